"""ONNX to ONNX: weight formats and the rounding into them."""
