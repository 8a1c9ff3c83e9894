"""What a job's process must do once, done before its job comes."""

from __future__ import annotations

import importlib
import sys

import onnx
import onnx_ir as ir
import onnxruntime

from seamline.graph.analysis import analyse
from seamline.pipeline.provenance import library_versions
from seamline.report.html import load_templates
from seamline.runtime.host import CPU
from seamline.runtime.saturation import cpu_saturates
from seamline.schema.manifest import Manifest
from seamline.schema.options import Options
from seamline.schema.report import Report

_MODULES = (
    "seamline.pipeline.run",
    "seamline.backends.tensorrt.support",
    "seamline.backends.tensorrt.rewrites",
    "numpy.ma",
    "numpy.random",
)
_SMALLEST = (
    '<ir_version: 10, opset_import: ["": 18]> m (float[N] x) => (float[M] y) { y = Concat<axis=0>(x, x) }'
)


def warm() -> None:
    for module in _MODULES:
        importlib.import_module(module)
    load_templates()
    library_versions()
    # ONNX, sympy and ONNX Runtime each fill their tables of operators on first use.
    proto = onnx.shape_inference.infer_shapes(onnx.parser.parse_model(_SMALLEST))
    analyse(ir.from_proto(proto).clone())
    onnxruntime.InferenceSession(proto.SerializeToString(), providers=[CPU])
    cpu_saturates()
    for schema in (Options, Report, Manifest):
        schema.model_rebuild()
    # Threads that copy or hash need the GIL between two chunks, and would wait 5 ms for it each time.
    sys.setswitchinterval(0.0002)
