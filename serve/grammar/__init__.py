"""Structured output, on llguidance: from what a request asks for to the tokens that may come next."""
