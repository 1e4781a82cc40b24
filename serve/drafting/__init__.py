"""Deciding what to draft in each round, and the drafters that do it."""
