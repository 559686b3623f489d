"""Canonical ONNX: what it is, and how it is read and written."""
