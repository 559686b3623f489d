"""Kernels that CUDA and ROCm share."""
