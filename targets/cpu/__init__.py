"""CPU kernels, written once for every instruction set."""
