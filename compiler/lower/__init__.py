"""From an ONNX graph to one Relax function over a ragged batch of tokens."""
