"""Moving a partition to an opset in which its operators take a half-precision type.

BF16 came to Cast and most arithmetic in opset 13, and to convolutions and pools only in 22.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from seamline.graph.origins import add_origins, origins
from seamline.graph.serialise import serialise
from seamline.graph.simplify.flatten import flatten
from seamline.pipeline.precision.formats import Format
from seamline.pipeline.precision.slots import Slots, computes_floats, is_weight, slots

_STEPS = (13, 14, 16, 22)
_IR_VERSION = 10


def upgrades(model: ir.Model, half: Format) -> Iterator[ir.Model]:
    """The model in each later opset that lets more of it be lowered, best first."""
    nodes = [node for node in model.graph if computes_floats(node)]

    def lowerable(opset: int) -> int:
        return sum(isinstance(slots(node, opset, half), Slots) for node in nodes)

    current = model.opset_imports[""]
    best = lowerable(current) if current >= half.first_opset else 0
    useful = []
    for opset in _STEPS:
        if best < len(nodes) and opset > current and lowerable(opset) > best:
            best = lowerable(opset)
            useful.append(opset)
    for opset in reversed(useful):
        if (converted := _convert(model, opset)) is not None:
            yield converted


def _convert(model: ir.Model, opset: int) -> ir.Model | None:
    weights = {
        name: value.const_value for name, value in model.graph.initializers.items() if is_weight(value)
    }

    def leave_out(_: ir.TensorProtocol, proto: onnx.TensorProto, is_main: bool) -> bool:
        if is_main and proto.name in weights:
            proto.data_location = onnx.TensorProto.EXTERNAL
            proto.external_data.add(key="location", value="left-out")
        return is_main and proto.name in weights

    try:
        proto = onnx.version_converter.convert_version(serialise(model, leave_out), opset)
        converted = ir.from_proto(onnx.shape_inference.infer_shapes(proto))
    except (
        RuntimeError,
        ValueError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ):
        return None
    graph = converted.graph
    for name in weights.keys() & graph.initializers.keys():
        graph.initializers[name].const_value = weights[name]
    old, new = (*model.graph.inputs, *model.graph.outputs), (*graph.inputs, *graph.outputs)
    if [value.name for value in old] != [value.name for value in new]:
        return None
    for before, after in zip(old, new, strict=True):
        after.type, after.shape = before.type, before.shape
    origins_of = {node.name: origins(node) for node in model.graph}
    for node in graph:
        add_origins(node, origins_of.get(node.name, ()))
    converted.ir_version = max(converted.ir_version, _IR_VERSION)
    return flatten(converted)
