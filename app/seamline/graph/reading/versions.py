"""The IR version and the opsets that a model is read under."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx

from seamline.errors import InvalidModelError
from seamline.graph.reading.outline import require_text

_WEIGHTS_APART_FROM_INPUTS = 4
_FUNCTIONS = 8
_SURELY_LOADS = 10


def settle_opsets(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> dict[str, int]:
    """One version per domain for the whole model. ONNX Runtime reads function bodies under it too."""
    if not model.opset_import:
        raise InvalidModelError(
            "The model names no opset: the file is cut off, or older than ONNX 1.0. "
            "Download or export it again."
        )
    opsets = _versions(model.opset_import)
    for function in model.functions:
        opsets = _versions(function.opset_import) | opsets
    for domain in sorted({node.domain for node in nodes} - opsets.keys()):
        if not domain:
            raise InvalidModelError("The model names no opset for ONNX's own operators. Export it again.")
        opsets[domain] = onnx.defs.onnx_ml_opset_version() if domain == "ai.onnx.ml" else 1
    _write(model, opsets)
    for function in model.functions:
        _write(function, {domain: opsets[domain] for domain in _versions(function.opset_import)})
    return opsets


def _versions(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    versions = {}
    for entry in imports:
        require_text(entry.domain)
        if not 0 <= entry.version < 2**31:
            raise InvalidModelError(f"The model names the opset {entry.version}. Export it again.")
        versions["" if entry.domain == "ai.onnx" else entry.domain] = entry.version
    return versions


def _write(owner: onnx.ModelProto | onnx.FunctionProto, opsets: dict[str, int]) -> None:
    del owner.opset_import[:]
    owner.opset_import.extend(onnx.helper.make_opsetid(*item) for item in opsets.items())


def loadable_ir_version(model: onnx.ModelProto) -> int:
    """A newer IR version only adds to the format, so the number alone may be lowered."""
    version = max(model.ir_version, _FUNCTIONS if model.functions else _WEIGHTS_APART_FROM_INPUTS)
    version = min(version, onnx.IR_VERSION)
    while version > _SURELY_LOADS and not _runtime_loads(version):
        version -= 1
    return version


@functools.cache
def _runtime_loads(ir_version: int) -> bool:
    import onnxruntime

    text = f'<ir_version: {ir_version}, opset_import: ["": 13]> g (float x) => (float y) {{ y = Neg(x) }}'
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        probe = onnx.parser.parse_model(text).SerializeToString()
        onnxruntime.InferenceSession(probe, options, providers=["CPUExecutionProvider"])
    except Exception:  # ONNX Runtime's errors share no base.
        return False
    return True
