"""Drafts from a trained head or a smaller model."""
