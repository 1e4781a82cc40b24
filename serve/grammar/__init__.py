"""Structured output, built on llguidance.

spec.py turns a request's `structured_outputs` into the text of a grammar, compiler.py compiles it for the model's
vocabulary, and cursor.py follows one reply through it to give the mask of the tokens that may come next.
"""
