"""What a run stores in its folder, and how it is resumed."""
