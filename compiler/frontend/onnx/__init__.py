"""Bring an ONNX graph into canonical form."""
