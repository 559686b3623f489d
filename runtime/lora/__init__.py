"""Read peft's LoRA adapters, check them against a plan, and lay them out for its kernels."""
