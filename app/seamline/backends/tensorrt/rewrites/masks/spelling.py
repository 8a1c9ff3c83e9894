"""How exporters spell a mask, and PyTorch's `masked_scatter`."""

from __future__ import annotations

import onnx_ir as ir

from seamline.backends.tensorrt.rewrites.masks.facts import extents
from seamline.graph.draft import known, require
from seamline.graph.simplify.constants import constant_of


def is_op(node: ir.Node, op_type: str) -> bool:
    return node.domain == "" and node.op_type == op_type


def plain_mask(mask: ir.Value) -> ir.Value:
    """The mask before the steps that change neither its shape nor which elements it selects."""
    while (node := mask.producer()) is not None and node.inputs and (earlier := node.inputs[0]) is not None:
        shaped = earlier.shape is not None and mask.shape is not None
        same_shape = is_op(node, "Expand") and shaped and extents(earlier) == extents(mask)
        from_bool = is_op(node, "Cast") and earlier.dtype == ir.DataType.BOOL
        if not (same_shape or from_bool or is_op(node, "Identity")):
            break
        mask = earlier
    return mask


def prefix_scatter(cut: ir.Node) -> ir.Node:
    """The ScatterND that alone reads `cut`, a Slice from the start of a vector.

    Where the Slice ends does not matter: the scatter runs only with one update for each index.
    """
    _, starts, _, _, steps = (*cut.inputs, None, None, None, None)[:5]
    require(is_op(cut, "Slice") and _numbers(starts) == [0] and (steps is None or _numbers(steps) == [1]))
    scatter = _only_reader(cut, position=2)
    require(is_op(scatter, "ScatterND"))
    return scatter


def widened_scatter(flatten: ir.Node, mask: ir.Value) -> ir.Node:
    """The ScatterND of `out[mask] = rows` where `out` has more axes than the mask.

    PyTorch flattens the rows, and spreads the mask over those axes for a NonZero of its own.
    """
    scatter = prefix_scatter(_only_reader(flatten, position=0))
    transpose = _producer(scatter.inputs[1], "Transpose")
    require(list(transpose.attributes.get_ints("perm", [1, 0])) == [1, 0])
    spread = known(_producer(transpose.inputs[0], "NonZero").inputs[0])
    column = known(_producer(spread, "Expand").inputs[0])
    require(plain_mask(known(_producer(column, "Unsqueeze").inputs[0])) is mask)
    own, whole = extents(mask), extents(known(scatter.inputs[0]))
    require(extents(spread) == whole and whole[: len(own)] == own)
    require(extents(column) == (*own, *[1] * (len(whole) - len(own))))
    return scatter


def _numbers(value: ir.Value | None) -> list[int]:
    return [int(number) for number in known(constant_of(value)).numpy().flat]


def _producer(value: ir.Value | None, op_type: str) -> ir.Node:
    node = known(known(value).producer())
    require(is_op(node, op_type))
    return node


def _only_reader(node: ir.Node, position: int) -> ir.Node:
    value = node.outputs[0]
    require(len(value.uses()) == 1 and not value.is_graph_output())
    ((reader, index),) = value.uses()
    require(index == position and reader.graph is node.graph)
    return reader
