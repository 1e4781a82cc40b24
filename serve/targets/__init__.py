"""The target models as the engine runs them. A target holds weights and computes with them, but keeps no state."""
