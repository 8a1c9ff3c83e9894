"""The IR version and the opsets that a model is read under."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx

from seamline.errors import InvalidModelError
from seamline.graph.reading import operators
from seamline.graph.reading.outline import require_text

_WEIGHTS_APART_FROM_INPUTS = 4
_FUNCTIONS = 8
# Every supported ONNX Runtime loads these, so most models need no probe.
_SURE_IR_VERSION, _SURE_OPSET = 10, 21


def settle_opsets(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> dict[str, int]:
    """One version per domain for the whole model. ONNX Runtime reads function bodies under it too."""
    if not model.opset_import:
        raise InvalidModelError(
            "The model names no opset: the file is cut off, or older than ONNX 1.0. "
            "Download or export it again."
        )
    opsets = opsets_of(model.opset_import)
    for function in model.functions:
        opsets = opsets_of(function.opset_import) | opsets
    for domain in sorted({node.domain for node in nodes} - opsets.keys()):
        if not domain:
            raise InvalidModelError("The model names no opset for ONNX's own operators. Export it again.")
        opsets[domain] = onnx.defs.onnx_ml_opset_version() if domain == "ai.onnx.ml" else 1
    _write(model, opsets)
    for function in model.functions:
        _write(function, {domain: opsets[domain] for domain in opsets_of(function.opset_import)})
    return opsets


def opsets_of(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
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
    while version > _SURE_IR_VERSION and not _runtime_loads(version, _SURE_OPSET):
        version -= 1
    return version


def lower_opset_for_runtime(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> None:
    """`onnx.helper` stamps a model with the newest opset, which ONNX Runtime may not load yet.

    The number is lowered only where every node means the same under both.
    """
    given = target = opsets_of(model.opset_import).get("", 0)
    while _SURE_OPSET < target <= onnx.defs.onnx_opset_version() and not _runtime_loads(
        _SURE_IR_VERSION, target
    ):
        target -= 1
    if target == given:
        return
    changed = [
        node
        for node in nodes
        if not node.domain
        and (found := operators.schema("", node.op_type, given))
        and found.since_version > target
    ]
    for node in changed:
        older = operators.signature("", node.op_type, target)
        if older is None or operators.fault_of(node, older):
            return
    if changed and (model.functions or not _converts_unchanged(model, target)):
        return
    owners: list[onnx.ModelProto | onnx.FunctionProto] = [model, *model.functions]
    for entry in (entry for owner in owners for entry in owner.opset_import if not entry.domain):
        entry.version = target


def _converts_unchanged(model: onnx.ModelProto, target: int) -> bool:
    try:
        converted = onnx.version_converter.convert_version(model, target)
        operators.check_types(converted)
    except Exception:  # The converter's errors share no base.
        return False
    return [node.op_type for node in converted.graph.node] == [node.op_type for node in model.graph.node]


@functools.cache
def _runtime_loads(ir_version: int, opset: int) -> bool:
    import onnxruntime

    header = f'<ir_version: {ir_version}, opset_import: ["": {opset}]>'
    text = f"{header} g (float x) => (float y) {{ y = Neg(x) }}"
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    try:
        probe = onnx.parser.parse_model(text).SerializeToString()
        onnxruntime.InferenceSession(probe, options, providers=["CPUExecutionProvider"])
    except Exception:  # ONNX Runtime's errors share no base.
        return False
    return True
