"""The device side of the engine: the round, the KV cache and graphs. It knows no request."""
