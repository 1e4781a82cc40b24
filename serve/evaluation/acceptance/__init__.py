"""Measuring a head's acceptance length."""
