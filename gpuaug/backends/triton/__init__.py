"""Fused kernels for CUDA, which the kornia backend uses for the passes that they can run."""
