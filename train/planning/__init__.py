"""What a run will do, how long it will take and how much memory it needs."""
