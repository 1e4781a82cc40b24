"""The replies that transformers generates, and how other replies are compared with them."""
