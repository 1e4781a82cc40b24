"""Heads on disk: our checkpoint, import and export."""
