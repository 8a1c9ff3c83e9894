"""TensorRT's limits on sizes, held against the whole of every profile.

Its builder enforces them at the opt shape at most, so an engine would build and then fail or be wrong.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from seamline.backends.protocol import Context, Extents
from seamline.graph.analysis import Analysis
from seamline.graph.edges import with_nested
from seamline.graph.shapes.symbols import Dim
from seamline.partition.selector import Refusal

# From NvInfer.h: ITopKLayer::setK, and INMSLayer, which drops the boxes past its limit without a word.
_MOST_K = 3840
_MOST_SCORES = 5000
# From "Volume Limits" in the reference of TensorRT's operators: kernels index with 32 bits.
_MOST_ELEMENTS = 2**31 - 1


def beyond_limits(node: ir.Node, context: Context) -> Refusal | None:
    for inner in with_nested(node):
        for extents in context.extents:
            if excess := next(_excesses(inner, context.analysis, extents), None):
                return Refusal("unsupported", f"{excess} A narrower range may keep it in an engine.")
    return None


def _excesses(node: ir.Node, analysis: Analysis, extents: Extents) -> Iterator[str]:
    shapes = [analysis.dims.get(value) if value else None for value in (*node.inputs, *node.outputs)]
    if node.op_type == "TopK":
        # K is the length of the result's axis, and no more than that of the input's.
        axis = node.attributes.get_int("axis", -1)
        lengths = [_greatest([dims[axis]], extents) for dims in shapes[:1] + shapes[-2:] if dims]
        if (k := min(lengths, default=math.inf)) > _MOST_K:
            yield f"TensorRT's TopK takes a K of at most {_MOST_K:,}, and here {_reach(k)}."
    if node.op_type == "NonMaxSuppression":
        scores = _greatest(shapes[1][1:], extents) if shapes[1] else math.inf
        if scores > _MOST_SCORES:
            yield f"TensorRT weighs at most {_MOST_SCORES:,} scores of an image, and here {_reach(scores)}."
    for value, dims in zip((*node.inputs, *node.outputs), shapes, strict=True):
        # Unlike K, a size without a bound is no sign of a large one. An engine's inputs all get bounds.
        if value and dims and _MOST_ELEMENTS < _greatest(dims, extents) < math.inf:
            # The axes need not all be longest at once.
            volume = _greatest([math.prod(dims)], extents)
            if volume > _MOST_ELEMENTS:
                limit = f"A tensor in TensorRT has at most {_MOST_ELEMENTS:,} elements"
                yield f"{limit}, and for '{value.name}' {_reach(volume)}."


def _greatest(sizes: Sequence[Dim], extents: Extents) -> float:
    """A bound on their product; infinite where one of them has none."""
    found = [extents.extent(size) for size in sizes]
    return math.inf if None in found else math.prod(extent[2] for extent in found if extent)


def _reach(size: float) -> str:
    return "nothing bounds that" if size == math.inf else f"that can be {size:,}"
