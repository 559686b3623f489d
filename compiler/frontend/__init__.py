"""Turn a checkpoint, a GGUF file or another exporter's ONNX into a canonical graph."""
