"""The host side of the engine: who runs, on which pages, and the text that comes out. No tensors."""
