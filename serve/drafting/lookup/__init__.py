"""Drafts from n-grams that have occurred before, which need no model."""
