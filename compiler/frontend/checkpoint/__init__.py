"""Build canonical ONNX from a checkpoint, without PyTorch."""
