"""The target as a source of text, features and logits."""
