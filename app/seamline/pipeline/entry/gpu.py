"""Executing and timing engines for another machine's job. Importing this loads no ONNX or TensorRT."""

from seamline.pipeline.execution.local import run_on_gpu

__all__ = ["run_on_gpu"]
