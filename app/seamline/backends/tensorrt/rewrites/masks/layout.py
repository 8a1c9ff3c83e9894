"""Facts through the operators that move elements, or make tensors from shapes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from seamline.backends.tensorrt.rewrites.masks.facts import (
    LONGEST_TRACKED,
    Extent,
    Facts,
    Mark,
    Size,
    broadcast,
    uniform,
)
from seamline.backends.tensorrt.rewrites.masks.step import Step
from seamline.graph.draft import known, require


def _shape(step: Step) -> Facts:
    extents = step[0].shape[step.integer("start", 0) : step.integer("end", step[0].rank)]
    return Facts((len(extents),), np.array(extents, dtype=object))


def _constant_of_shape(step: Step) -> Facts:
    fill = step.node.attributes.get_tensor("value")
    exact = fill is not None and fill.dtype == ir.DataType.INT64
    return uniform(step.extents(0), known(fill).numpy().item() if exact else Mark.FIXED)


def _range(step: Step) -> Facts:
    if [operand.vector() for operand in step.given] == [[0], [Mark.COUNT], [1]]:
        return uniform([Mark.COUNT], Mark.PLACE)
    step.require_fixed(0)
    return uniform([Size()], Mark.FIXED)


def _expand(step: Step) -> Facts:
    shape = broadcast([step[0].shape, step.extents(1)])
    return Facts(shape, step[0].entries[(None,) * (len(shape) - step[0].rank) + (...,)])


def _transpose(step: Step) -> Facts:
    order = step.integers("perm", 1) or list(reversed(range(step[0].rank)))
    require(sorted(order) == list(range(step[0].rank)))
    return Facts(tuple(step[0].shape[axis] for axis in order), step[0].entries.transpose(order))


def _unsqueeze(step: Step) -> Facts:
    axes = known(step.integers("axes", 1))
    shape = list(step[0].shape)
    for axis in sorted(axis % (step[0].rank + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return _refold(step[0], shape)


def _squeeze(step: Step) -> Facts:
    # Without axes it would also drop the axis of a single row.
    axes = {step[0].other_axis(axis) for axis in known(step.integers("axes", 1) or None)}
    return _refold(step[0], [extent for axis, extent in enumerate(step[0].shape) if axis not in axes])


def _reshape(step: Step) -> Facts:
    source, target = step[0], step.extents(1)
    for axis, extent in enumerate(target[: source.rank]):
        if not step.integer("allowzero", 0):
            # An unknown extent may be 0, which would copy the count.
            require(not isinstance(extent, Size) or axis != source.row_axis)
            target[axis] = source.shape[axis] if extent == 0 else extent
    if -1 in target:
        target[target.index(-1)] = _quotient(source.shape, [extent for extent in target if extent != -1])
    require((Mark.COUNT in target) == (Mark.COUNT in source.shape))
    if (old := source.row_axis) is not None:
        new = target.index(Mark.COUNT)
        before = _volume(source.shape[:old]) == _volume(target[:new])
        require(before or _volume(source.shape[old:]) == _volume(target[new:]))
    return _refold(source, target)


def _volume(shape: Sequence[Extent]) -> tuple[int, Counter[Extent]]:
    numbers = math.prod(extent for extent in shape if isinstance(extent, int))
    return numbers, Counter(extent for extent in shape if not isinstance(extent, int))


def _quotient(whole: Sequence[Extent], part: Sequence[Extent]) -> Extent:
    if _volume(whole) == _volume([*part, Mark.COUNT]):
        return Mark.COUNT
    (number, symbols), (divisor, cancelled) = _volume(whole), _volume(part)
    return number // divisor if divisor and symbols == cancelled else Size()


def _refold(source: Facts, shape: Sequence[Extent]) -> Facts:
    """The same elements in the same order, in another shape."""
    if source.entries.size == 1:
        return uniform(shape, source.entries.item())
    if [extent for extent in source.shape if extent != 1] != [extent for extent in shape if extent != 1]:
        return uniform(shape, source.mark)
    kept = (held for held, extent in zip(source.entries.shape, source.shape, strict=True) if extent != 1)
    return Facts(tuple(shape), source.entries.reshape([1 if extent == 1 else next(kept) for extent in shape]))


def _concat(step: Step) -> Facts:
    parts = step.given
    require(len({(part.rank, part.row_axis) for part in parts}) == 1)
    axis = parts[0].other_axis(step.integer("axis", 0))
    lengths = [length for part in parts if isinstance(length := part.shape[axis], int)]
    shape = list(parts[0].shape)
    shape[axis] = sum(lengths) if len(lengths) == len(parts) else Size()
    if len(lengths) < len(parts) or sum(lengths) > LONGEST_TRACKED:
        return uniform(shape, step.mark)
    held = np.broadcast_shapes(*(np.delete(part.entries.shape, axis) for part in parts))
    spread = [
        np.broadcast_to(part.entries, (*held[:axis], length, *held[axis:]))
        for part, length in zip(parts, lengths, strict=True)
    ]
    return Facts(tuple(shape), np.concatenate(spread, axis))


def _slice(step: Step) -> Facts:
    result = step[0]
    starts, ends = step[1].vector(), step[2].vector()
    axes = step.integers("axes", 3) or range(len(starts))
    strides = step.integers("steps", 4) or [1] * len(starts)
    require(len(starts) == len(ends) == len(axes) == len(strides) and result.rank)
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        if axis % result.rank == result.row_axis and (start, end, stride) == (0, Mark.COUNT, 1):
            continue
        require(all(isinstance(bound, int | Size) or bound is Mark.FIXED for bound in (start, end)))
        axis = result.other_axis(axis)
        shape, length = list(result.shape), result.shape[axis]
        if isinstance(start, int) and isinstance(end, int) and isinstance(length, int) and stride > 0:
            window = slice(start, end, stride)
            shape[axis] = len(range(length)[window])
            same = result.entries.shape[axis] != length
            result = Facts(
                tuple(shape), result.entries if same else result.entries[(*[slice(None)] * axis, window)]
            )
        else:
            shape[axis] = Size()
            result = uniform(shape, result.mark)
    return result


def _gather(step: Step) -> Facts:
    data, indices = step[0], step[1]
    axis = data.other_axis(step.integer("axis", 0))
    require(indices.mark is not Mark.TAINTED)
    shape = (*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :])
    length = data.entries.shape[axis]
    if length == 1 and indices.mark is Mark.FIXED:
        picks = np.zeros((1,) * indices.rank, int)
    elif all(isinstance(entry, int) and -length <= entry < length for entry in indices.entries.flat):
        picks = indices.entries.astype(int)
    else:
        return uniform(shape, step.mark)
    return Facts(shape, np.array(np.take(data.entries, picks, axis), dtype=object))


LAYOUT: dict[str, Callable[[Step], Facts]] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Gather": _gather,
    "Identity": lambda step: step[0],
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
