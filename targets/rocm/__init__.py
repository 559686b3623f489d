"""AMD GPUs, through LLVM."""
