"""The OpenAI-compatible server behind serve-head.

A request passes connections.py and guards.py, and arrives at a route in app.py. uploads.py reads its body. serve/openai
checks the body and turns it into the engine's requests, with serve/chat handling tools and reasoning. worker.py runs
those requests on the engine's thread, and job_response.py sends the reply as it is generated.
"""
