"""Work on booleans and bytes, moved to types that TensorRT computes with."""

from __future__ import annotations

import onnx_ir as ir

from seamline.graph.draft import Draft, known, require
from seamline.graph.rewrite import Rule

# They only move the elements of their first input, so a cast gives the same before them as after.
_MOVING = ("Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_WIDE = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT32, ir.DataType.INT64)


def _cast_first(cast: ir.Node, draft: Draft) -> None:
    value, chain = known(cast.inputs[0]), []
    require(value.dtype == ir.DataType.UINT8 and cast.attributes.get_int("to") in _WIDE)
    while (mover := value.producer()) is not None:
        require(mover.domain == "" and mover.op_type in _MOVING)
        chain.append(mover)
        value = known(mover.inputs[0])
    # A weight, such as a quantised embedding, would be stored at several times its size.
    require(chain and value.is_graph_input() and not value.is_initializer())
    (value,) = draft.copy(cast, [value])
    for mover in reversed(chain):
        (value,) = draft.copy(mover, [value, *mover.inputs[1:]])
        value.type = cast.outputs[0].type
    draft.replace(cast, value)


def _reduce_flags(node: ir.Node, draft: Draft) -> None:
    flags = known(node.inputs[0])
    require(flags.dtype == ir.DataType.BOOL)
    (extreme,) = draft.copy(node, [draft.cast(flags, ir.DataType.INT32), *node.inputs[1:]])
    extreme.type = ir.TensorType(ir.DataType.INT32)
    # Not a cast: the maximum of no elements is the lowest integer, and must come out false.
    draft.replace(node, draft.op("Greater", extreme, draft.constant(0, ir.DataType.INT32)))


# Always: an engine takes uint8 only as an input or output, so no single node shows the refusal in full.
CAST_BYTES_FIRST = Rule(
    "cast_bytes_first",
    "A uint8 input is now cast before it is transposed, sliced or reshaped.",
    ("always",),
    ("Cast",),
    _cast_first,
)
REDUCE_FLAGS = Rule(
    "reduce_flags",
    "An any or all over booleans now works on int32.",
    ("refused",),
    ("ReduceMax", "ReduceMin"),
    _reduce_flags,
)
