"""What the backends and the runtime both need: the GPU, CUDA, and the editions of TensorRT."""
