"""Weight formats, and the methods that quantize an ONNX graph's weights to them."""
