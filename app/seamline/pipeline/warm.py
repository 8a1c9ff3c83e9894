"""What a job's process must do once, done before its job comes."""

from __future__ import annotations

import gc
import importlib
import sys

import onnx_ir as ir

from seamline.graph.analysis import analyse
from seamline.report.html import load_templates
from seamline.schema.manifest import Manifest
from seamline.schema.options import Options
from seamline.schema.report import Report

_MODULES = ("pipeline.stages", "backends.tensorrt.support", "backends.tensorrt.rewrites")
_SMALLEST = (
    '<ir_version: 10, opset_import: ["": 18]> m (float[N] x) => (float[M] y) { y = Concat<axis=0>(x, x) }'
)


def warm() -> None:
    for module in _MODULES:
        importlib.import_module(f"seamline.{module}")
    load_templates()
    analyse(ir.from_onnx_text(_SMALLEST))
    for schema in (Options, Report, Manifest):
        schema.model_rebuild()
    # The libraries' objects live as long as the process, so no collection need scan them.
    gc.freeze()
    # Threads that copy or hash need the GIL between two chunks, and would wait 5 ms for it each time.
    sys.setswitchinterval(0.0002)
