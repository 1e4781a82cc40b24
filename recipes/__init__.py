"""YAML recipes and launch configs."""
