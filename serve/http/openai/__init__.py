"""The request bodies and replies of OpenAI's API."""
