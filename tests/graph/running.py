"""Loading bytes, and running models in stock ONNX Runtime."""

import onnx_ir as ir
import onnxruntime

from seamline.graph.load import load
from seamline.schema.config import PipelineConfig

CONFIG = PipelineConfig()


def loaded(content, folder, **limits):
    path = folder / "blob"
    path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
    return load(path, folder / "workspace", PipelineConfig(**limits))


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = ir.to_proto(model).SerializeToString() if isinstance(model, ir.Model) else model
    return onnxruntime.InferenceSession(
        source, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )


def run(model, feeds):
    return session(model).run(None, feeds)
