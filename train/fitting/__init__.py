"""The training loop, and the head that it starts from."""
