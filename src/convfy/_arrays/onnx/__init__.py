"""Running the array code on symbolic arrays, which record it as an ONNX graph."""
