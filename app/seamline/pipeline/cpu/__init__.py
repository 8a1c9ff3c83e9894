"""Running ONNX graphs in ONNX Runtime on the CPU."""
