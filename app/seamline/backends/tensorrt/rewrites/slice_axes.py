"""TensorRT needs a Slice's axes when its bounds are computed."""

from __future__ import annotations

import onnx_ir as ir

from seamline.graph.draft import Draft, known, require
from seamline.graph.rewrite import Rule


def _spell_out_axes(node: ir.Node, draft: Draft) -> None:
    data, starts, ends, axes, steps = (*node.inputs, None, None, None, None)[:5]
    count = known(known(starts).shape)[0]
    require(axes is None and isinstance(count, int))
    default = draft.constant(range(count if isinstance(count, int) else 0), known(known(starts).dtype))
    draft.replace(node, draft.op("Slice", data, starts, ends, default, steps))


SPELL_OUT_AXES = Rule(
    "spell_out_axes", "A Slice was given its default axes.", ("refused",), ("Slice",), _spell_out_axes
)
