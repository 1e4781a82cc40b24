"""The shipped recipes, and launch configs for accelerate."""
