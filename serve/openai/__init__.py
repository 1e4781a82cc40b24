"""The request bodies, replies and errors of OpenAI's API."""
