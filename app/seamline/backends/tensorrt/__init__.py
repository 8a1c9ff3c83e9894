"""TensorRT and TensorRT-RTX: one code path for both editions."""
