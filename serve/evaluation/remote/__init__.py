"""Evaluating a running OpenAI-compatible server."""
