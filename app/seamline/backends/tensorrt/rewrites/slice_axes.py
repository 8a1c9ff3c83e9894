"""TensorRT needs a Slice's axes when its bounds are computed."""

from __future__ import annotations

import onnx_ir as ir

from seamline.graph.draft import Draft, fixed_extent, known, operands, require
from seamline.graph.rewrite import Rule


def _spell_out_axes(node: ir.Node, draft: Draft) -> None:
    (data, starts, ends), (axes, steps) = operands(node, 3, 2)
    require(axes is None)
    default = draft.constant(range(fixed_extent(starts, 0)), known(starts.dtype))
    draft.replace(node, draft.op("Slice", data, starts, ends, default, steps))


SPELL_OUT_AXES = Rule(
    "spell_out_axes", "A Slice was given its default axes.", ("refused",), ("Slice",), _spell_out_axes
)
