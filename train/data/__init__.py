"""The training text: its corpus, examples, generation and batches."""
