"""Facts through the operators that compute within a row.

Matrix products and convolutions are left out on purpose: there a mask saves real work.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_ir as ir

from seamline.backends.tensorrt.rewrites.masks.facts import (
    Entry,
    Facts,
    Mark,
    Size,
    broadcast,
    uniform,
    weakest,
)
from seamline.backends.tensorrt.rewrites.masks.step import Step
from seamline.graph.draft import known, require

_ELEMENTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu
    Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish
    Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign
    Sqrt Sub Sum Tan Tanh ThresholdedRelu Where Xor
"""
_REDUCTIONS = """
    ArgMax ArgMin ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare
"""
_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Equal": operator.eq}


def _elementwise(step: Step) -> Facts:
    shape = broadcast([operand.shape for operand in step.given])
    combine = np.frompyfunc(partial(_entry, step.node.op_type), len(step.given), 1)
    return Facts(shape, np.array(combine(*(operand.entries for operand in step.given)), dtype=object))


def _entry(op_type: str, *entries: Entry) -> Entry:
    """Enough arithmetic to follow how exporters prepare the shape for an Expand."""
    if op_type in _ARITHMETIC and all(isinstance(entry, int) and abs(entry) < 2**15 for entry in entries):
        return int(_ARITHMETIC[op_type](*entries))
    if op_type == "Equal" and -1 in entries and any(e is Mark.COUNT or isinstance(e, Size) for e in entries):
        return 0
    if op_type == "Where" and isinstance(entries[0], int):
        return entries[1] if entries[0] else entries[2]
    return weakest(entries)


def _cast(step: Step) -> Facts:
    return step[0] if step.integer("to", 0) == ir.DataType.INT64 else uniform(step[0].shape, step.mark)


def _softmax(step: Step) -> Facts:
    # Before opset 13 it works on all axes from `axis` on.
    first = step[0].other_axis(step.integer("axis", -1 if step.opset >= 13 else 1))
    require(step.opset >= 13 or Mark.COUNT not in step[0].shape[first:])
    return uniform(step[0].shape, step.mark)


def _cumsum(step: Step) -> Facts:
    for axis in known(step.integers("axis", 1)):
        step[0].other_axis(axis)
    return uniform(step[0].shape, step.mark)


def _reduce(step: Step) -> Facts:
    single = step.node.op_type.startswith("Arg")
    asked = [step.integer("axis", 0)] if single else known(step.integers("axes", 1) or None)
    axes = {step[0].other_axis(axis) for axis in asked}
    keep = step.integer("keepdims", 1)
    shape = [1 if axis in axes else n for axis, n in enumerate(step[0].shape) if keep or axis not in axes]
    return uniform(shape, step.mark)


def _pad(step: Step) -> Facts:
    step.require_fixed(1)
    pads = known(step.integers("pads", 1))
    axes = step.integers("axes", 3) or range(step[0].rank)
    require(len(pads) == 2 * len(axes))
    shape = list(step[0].shape)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        if before or after:
            length = shape[step[0].other_axis(axis)]
            shape[axis] = length + before + after if isinstance(length, int) else Size()
    return uniform(shape, step.mark)


def _gather_elements(step: Step) -> Facts:
    data, indices = step[0], step[1]
    axis = data.other_axis(step.integer("axis", 0))
    lookup = data.row_axis is None and indices.row_axis == axis
    require(indices.mark is not Mark.TAINTED and (lookup or data.row_axis == indices.row_axis))
    return uniform(indices.shape, step.mark)


def _gather_nd(step: Step) -> Facts:
    data, indices = step[0], step[1]
    depth = len(indices.components())
    require(step.integer("batch_dims", 0) == 0 and data.row_axis is None and step.mark is not Mark.TAINTED)
    return uniform((*indices.shape[:-1], *data.shape[depth:]), step.mark)


def _scatter_nd(step: Step) -> Facts:
    """`rows[:, column] = updates`: each row of the updates goes to the row of the same number."""
    data, indices, updates = step[0], step[1], step[2]
    components = indices.components()
    axis = known(data.row_axis)
    require(axis < len(components) and components.pop(axis) is Mark.PLACE)
    require(weakest(components) is Mark.FIXED and updates.row_axis == indices.row_axis)
    return uniform(data.shape, weakest([data.mark, updates.mark]))


COMPUTE: dict[str, Callable[[Step], Facts]] = {
    **dict.fromkeys(_ELEMENTWISE.split(), _elementwise),
    **dict.fromkeys(_REDUCTIONS.split(), _reduce),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _softmax),
    "Cast": _cast,
    "CumSum": _cumsum,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "ScatterND": _scatter_nd,
}
