"""The kernels for GPUs, written in Triton."""
