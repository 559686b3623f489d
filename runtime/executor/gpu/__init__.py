"""Run a plan on a CUDA or ROCm device."""
