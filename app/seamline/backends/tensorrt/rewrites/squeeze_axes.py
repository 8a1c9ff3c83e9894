"""Without axes, TensorRT squeezes only what it knows to be 1 while it parses; with empty axes, nothing."""

from __future__ import annotations

import onnx_ir as ir

from seamline.graph.draft import Draft, known, operands, require
from seamline.graph.rewrite import Rule


def _spell_out_squeeze(node: ir.Node, draft: Draft) -> None:
    (data,), (axes,) = operands(node, 1, 1)
    require(not node.attributes.get_ints("axes") and (axes is None or axes.shape == [0]))
    shape = known(data.shape)
    if ones := [axis for axis, size in enumerate(shape) if size == 1]:
        data = draft.op("Squeeze", data, axes=ones)
    # A dynamic axis still goes where it is 1, so the rule holds outside the profiles too.
    draft.replace(node, data if shape.is_static() else draft.op("Squeeze", data))


SPELL_OUT_SQUEEZE = Rule(
    "spell_out_squeeze",
    "A Squeeze was given the axes that are always 1.",
    ("refused",),
    ("Squeeze",),
    _spell_out_squeeze,
)
