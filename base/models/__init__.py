"""Loading models in the forms that users have: folders, Hub names, adapters, GGUF files and quantized checkpoints."""
