"""ONNX places a Resize's samples by its scales, and TensorRT by the ratio of its rounded sizes."""

from __future__ import annotations

from fractions import Fraction

import numpy as np
import onnx_ir as ir

from seamline.graph.draft import Draft, attributes_of, known, require
from seamline.graph.rewrite import Rule

_MOST_PADDING = 100
_MOST_SHRINKING = 4096
_PLAIN = ("half_pixel", "pytorch_half_pixel", "asymmetric")
_WITH_SIZES = 11


def rounded_axes(node: ir.Node) -> dict[int, np.float32]:
    """The constant scales of a Resize or an Upsample that may give no whole size, by axis."""
    shape = node.inputs[0].shape if node.inputs[0] else None
    # Whichever opset, the scales are the second of two inputs, or else the third.
    given = node.inputs[min(len(node.inputs), 3) - 1] if len(node.inputs) > 1 else None
    tensor = ir.convenience.get_const_tensor(given) if given else None
    stated = node.attributes.get_floats("scales", ()) if tensor is None else tensor.numpy()
    scales = np.ravel(stated).astype(np.float32)
    if not shape or node.attributes.get_string("coordinate_transformation_mode") == "align_corners":
        return {}
    rounded = {}
    for axis, scale in zip(node.attributes.get_ints("axes", range(len(shape))), scales, strict=False):
        size = shape[axis]
        if (scale * np.float32(size if isinstance(size, int) else 1)) % 1:
            rounded[axis % len(shape)] = scale
    return rounded


def _pad_and_crop(node: ir.Node, draft: Draft) -> None:
    """Repeats the last element until the size is whole, as the Resize does by itself past the end."""
    rounded, attributes = rounded_axes(node), attributes_of(node)
    coordinates = attributes.get("coordinate_transformation_mode", "half_pixel")
    require(rounded and draft.opset >= _WITH_SIZES and coordinates in _PLAIN)
    require(not attributes.get("antialias") and not attributes.get("exclude_outside"))
    x, scales = known(node.inputs[0]), known(ir.convenience.get_const_tensor(known(node.inputs[2]))).numpy()
    rank, zero, one = len(known(x.shape)), draft.constant(0), draft.constant(1)
    whole = np.ones(rank, np.float32)
    whole[list(attributes.pop("axes", range(rank)))] = scales
    shape, sizes, kept = draft.op("Shape", x), [], []
    for axis, scale in enumerate(whole):
        size = draft.op("Gather", shape, draft.constant(axis))
        scaled = draft.op(
            "Mul", draft.cast(size, ir.DataType.FLOAT), draft.constant(scale, ir.DataType.FLOAT)
        )
        wanted = length = draft.cast(scaled, ir.DataType.INT64)
        if axis in rounded:
            require(bool(1 / _MOST_SHRINKING <= scale < np.inf))
            # A scale of 1/n pads by less than n, and so by less than any input that gives a result.
            ratio = Fraction(float(scale)).limit_denominator(max(_MOST_PADDING, round(1 / float(scale))))
            require(np.float32(ratio) == scale)
            step = draft.constant(ratio.denominator)
            blocks = draft.op("Div", draft.op("Add", size, draft.constant(ratio.denominator - 1)), step)
            places, last = (
                draft.op("Range", zero, draft.op("Mul", blocks, step), one),
                draft.op("Sub", size, one),
            )
            if coordinates == "pytorch_half_pixel":
                # An only sample lies at the first element.
                last = draft.op("Where", draft.op("Equal", wanted, one), zero, last)
            x = draft.op(
                "Gather", x, draft.op("Where", draft.op("Less", places, last), places, last), axis=axis
            )
            length = draft.op("Mul", blocks, draft.constant(ratio.numerator))
            kept.append(draft.op("Unsqueeze", wanted, axes=[0]))
        sizes.append(draft.op("Unsqueeze", length, axes=[0]))
    unused = draft.constant([], ir.DataType.FLOAT) if draft.opset < 13 else None
    resized = draft.op("Resize", x, unused, unused, draft.op("Concat", *sizes, axis=0), **attributes)
    starts, axes = draft.constant([0] * len(kept)), draft.constant(sorted(rounded))
    draft.replace(node, draft.op("Slice", resized, starts, draft.op("Concat", *kept, axis=0), axes))


RESIZE_WHOLE_SIZES = Rule(
    "resize_whole_sizes",
    "A Resize now pads its input to a size that its scale makes whole, and crops its result.",
    ("refused",),
    ("Resize",),
    _pad_and_crop,
)
