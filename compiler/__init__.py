"""Compile models into plans. The names listed here are public."""

from precast.compiler.pipeline import compile_model, export_model

__all__ = ["compile_model", "export_model"]
