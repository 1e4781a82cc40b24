"""The OpenAI-compatible server behind serve-head.

A request arrives at a route in app.py. The openai/ package checks its body and turns it into the engine's requests,
with chat/ handling tools and reasoning. worker.py runs those requests on the engine's thread, and job_response.py sends
the reply as it is generated.
"""
