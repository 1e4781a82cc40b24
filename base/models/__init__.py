"""Models as users have them: folders, Hub names, adapters, GGUF files and quantized checkpoints."""
