"""Reading GGUF files, so that they can be used as targets."""
