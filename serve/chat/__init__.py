"""Enforces tool calls and answer formats with grammars, and parses replies into their parts. Start at `plan.py`."""
