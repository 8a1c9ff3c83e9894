"""A 3-D Resize as a 5-D one."""

from __future__ import annotations

import onnx_ir as ir

from seamline.graph.draft import Draft, attributes_of, known, require
from seamline.graph.rewrite import Rule


def _lift(node: ir.Node, draft: Draft) -> None:
    """TensorRT's builder fails on a 3-D Resize that follows a recurrent layer of dynamic length.

    Two leading axes rather than one: ONNX Runtime then runs the same kernel, and rounds the same.
    """
    data = known(node.inputs[0])
    attributes = attributes_of(node)
    require(len(known(data.shape)) == 3 and "axes" not in attributes and not attributes.get("antialias"))
    require(attributes.get("mode") != "cubic")
    require(attributes.get("coordinate_transformation_mode") != "tf_crop_and_resize")
    require(attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch")
    if "scales" in attributes:
        attributes["scales"] = [1.0, 1.0, *attributes["scales"]]
    inputs = [draft.op("Unsqueeze", data, axes=[0, 1]), *node.inputs[1:]]
    # Whichever opset, the scales or the sizes come last, and the one not in use is absent or empty.
    if len(inputs) > 1:
        position = max(at for at, value in enumerate(inputs) if value is not None and value.shape != (0,))
        factors = known(inputs[position])
        require(position and factors.shape == (3,))
        inputs[position] = draft.op("Concat", draft.constant([1, 1], known(factors.dtype)), factors, axis=0)
    draft.replace(node, draft.op("Squeeze", draft.op(node.op_type, *inputs, **attributes), axes=[0, 1]))


LIFT_RESIZE = Rule(
    "lift_resize",
    "A Resize of a 3-D tensor became one of a 5-D tensor.",
    ("failed",),
    ("Resize", "Upsample"),
    _lift,
)
