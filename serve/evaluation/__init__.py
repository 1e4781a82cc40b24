"""Proof that drafting leaves the output unchanged, and what it gains."""
