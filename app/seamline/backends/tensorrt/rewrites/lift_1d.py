"""1-D convolutions and pools as 2-D ones of height 1.

TensorRT does the same inside, but its builder loses track of the extra axis in some neighbourhoods.
"""

from __future__ import annotations

import onnx_ir as ir

from seamline.graph.draft import Draft, attributes_of, known, require
from seamline.graph.rewrite import Rule

_HEIGHT = 2
# What each per-axis attribute holds for the new axis. ConvTranspose's `output_shape` has spatial axes only.
_NEUTRAL = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_padding": 0, "output_shape": 1}


def _lift(node: ir.Node, draft: Draft) -> None:
    attributes = attributes_of(node)
    ranks = [len(value.shape) for value in node.inputs[:2] if value is not None and value.shape is not None]
    require(3 in ranks or len(attributes.get("kernel_shape", ())) == 1)
    for name in [name for name in attributes if name in _NEUTRAL]:
        require(len(attributes[name]) == 1)
        attributes[name] = [_NEUTRAL[name], *attributes[name]]
    if "pads" in attributes:
        require(len(attributes["pads"]) == 2)
        attributes["pads"] = [0, attributes["pads"][0], 0, attributes["pads"][1]]
    lifted = [draft.op("Unsqueeze", known(value), axes=[_HEIGHT]) for value in node.inputs[:2]]
    result = draft.op(node.op_type, *lifted, *node.inputs[2:], **attributes)
    draft.replace(node, draft.op("Squeeze", result, axes=[_HEIGHT]))


LIFT_1D = Rule(
    "lift_1d",
    "A 1-D convolution or pool became a 2-D one of height 1.",
    ("failed",),
    ("Conv", "ConvTranspose", "AveragePool", "MaxPool", "LpPool"),
    _lift,
)
