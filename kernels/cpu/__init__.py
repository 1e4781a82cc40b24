"""The kernels for CPUs, written in C. Their activations are always float32."""
