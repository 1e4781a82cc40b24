"""Structured output, built on llguidance.

spec.py turns a request's `structured_outputs` into the text of a grammar, and compiler.py checks it. cursor.py follows
one reply through it, on a matcher of its own, to give the mask of the tokens that may come next. pacing.py keeps slow
masks off the engine's thread.
"""
