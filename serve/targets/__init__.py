"""Targets: weights and maths, with no state."""
