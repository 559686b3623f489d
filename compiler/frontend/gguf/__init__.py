"""llama.cpp's GGUF files as models."""

from precast.compiler.frontend.gguf.graph import read_gguf

__all__ = ["read_gguf"]
