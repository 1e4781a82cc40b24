"""The device side of the engine: the round, the KV cache and graphs. It sees plain records, and never a request."""
