"""Builds the training text from users' data or the target's own replies, stores it, and serves it in batches."""
