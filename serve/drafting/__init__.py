"""Drafting: what to draft each round, and the drafters that do it."""
