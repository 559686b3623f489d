"""Compile models into plans. The names listed here are public."""

from precast.compiler.api import compile_model, export_model
from precast.compiler.evaluate.limits import QualityError

__all__ = ["QualityError", "compile_model", "export_model"]
