"""The PyTorch twins. Each specifies a kernel, and stands in for it where that cannot run."""
