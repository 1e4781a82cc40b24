"""The reference kernels in PyTorch. Each specifies a C or Triton kernel, and replaces it where that cannot run."""
