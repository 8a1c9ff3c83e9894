"""Recognising a normalisation that is spelled out: a tensor divided by its own length."""

from __future__ import annotations

import math

import onnx_ir as ir

from seamline.pipeline.precision.operands import count, maker, operand, reduced_axes, same_width, scalar


def normalised(node: ir.Node) -> tuple[float, bool] | None:
    """For such a Mul or Div: a bound on each element, and whether it bounds each row's length too."""
    a, b = node.inputs
    for source, factor, power in [(a, b, -1)] if node.op_type == "Div" else [(a, b, 1), (b, a, 1)]:
        if found := _length(source, factor, power):
            return found[0], -1 in found[1] and same_width(source, node.outputs[0])
    return None


def _length(source: ir.Value | None, factor: ir.Value | None, power: float) -> tuple[float, list[int]] | None:
    """Goes back from `factor` to a reduction, and keeps the power to which the product raises that."""
    while (node := factor.producer() if (factor := _plain(factor)) else None) and not node.domain:
        factor, second = operand(node, 0), operand(node, 1)
        match node.op_type:
            case "Sqrt":
                power /= 2
            case "Reciprocal":
                power = -power
            case "Div" if scalar(factor) == 1:
                factor, power = second, -power
            case "Pow":
                power *= scalar(second)
            # An epsilon or a floor only makes the divisor larger.
            case "Add" | "Max" if power < 0 and len(node.inputs) == 2 and scalar(second) >= 0:
                pass
            case "Add" | "Max" if power < 0 and len(node.inputs) == 2 and scalar(factor) >= 0:
                factor = second
            case "Clip" if power < 0 and operand(node, 2) is None and "max" not in node.attributes:
                pass
            case "Expand":
                pass
            case "ReduceL2" if power == -1:
                return _over(node, source, factor)
            case "ReduceSumSquare" if power == -0.5:
                return _over(node, source, factor)
            case "ReduceSum" | "ReduceMean" if power == -0.5:
                return _over(node, source, _squared(factor))
            case _:
                break
    return None


def _over(
    reduction: ir.Node, source: ir.Value | None, measured: ir.Value | None
) -> tuple[float, list[int]] | None:
    axes = reduced_axes(reduction)
    if not axes or _plain(measured) is not _plain(source) or not reduction.attributes.get_int("keepdims", 1):
        return None
    return math.sqrt(count(source, axes)) if reduction.op_type == "ReduceMean" else 1.0, axes


def _squared(value: ir.Value | None) -> ir.Value | None:
    node = maker(_plain(value), "Pow", "Mul")
    if node is None:
        return None
    a, b = node.inputs
    return a if (scalar(b) == 2 if node.op_type == "Pow" else a is b) else None


def _plain(value: ir.Value | None) -> ir.Value | None:
    """Without the copies and widening casts before it."""
    while (node := maker(value, "Identity", "Cast")) and node.outputs[0].dtype == ir.DataType.FLOAT:
        value = node.inputs[0]
    return value
