"""Heads on disk. There is one file per layout, which both reads and writes it; `checkpoint.py` has our own."""
