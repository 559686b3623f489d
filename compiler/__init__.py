"""Compile models into plans. The names listed here are public."""

from precast.compiler.evaluate.quality import QualityError
from precast.compiler.pipeline import compile_model, export_model

__all__ = ["QualityError", "compile_model", "export_model"]
