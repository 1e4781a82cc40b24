"""Drafting with a trained head or with a smaller model."""
