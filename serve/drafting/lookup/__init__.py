"""Drafting from n-grams that have occurred before, which needs no model."""
