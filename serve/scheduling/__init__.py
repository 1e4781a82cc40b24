"""The host side of the engine: which requests run, on which pages, and the text that comes out. It uses no tensors."""
