"""Seamline compiles what TensorRT can take of an ONNX model and explains the rest."""
