"""Tools and reasoning: into a model's prompt and grammar, and out of its reply. Start with `plan.py`."""
