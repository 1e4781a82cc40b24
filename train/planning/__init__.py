"""What a run will do, how much memory it needs, and how long it takes."""
