"""Follows a NonZero to the scatters that end its selection, proving on the way that rows are independent."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from seamline.backends.tensorrt.rewrites.masks.compute import COMPUTE
from seamline.backends.tensorrt.rewrites.masks.dense import Dense
from seamline.backends.tensorrt.rewrites.masks.facts import Coordinate, Facts, Mark, extents, independent
from seamline.backends.tensorrt.rewrites.masks.layout import LAYOUT
from seamline.backends.tensorrt.rewrites.masks.step import Step
from seamline.graph.draft import Draft, NoMatchError, known, require
from seamline.graph.rewrite import Rule

# Rows that were not selected may hold anything. These operators can fail on an integer second operand,
# so in those rows they get this one instead.
_HARMLESS = {"Gather": 0, "GatherElements": 0, "GatherND": 0, "Div": 1, "Mod": 1}


class _Region:
    """The nodes between the NonZeros of one mask and its scatters, with their dense twins."""

    def __init__(self, first: ir.Node, draft: Draft) -> None:
        self._draft = draft
        self._graph = first.graph
        self._mask = _source(known(first.inputs[0]))
        self._dense = Dense(self._mask, draft)
        self._facts: dict[ir.Value, Facts] = {}
        self._twins: dict[ir.Value, ir.Value] = {}
        self.readers = {first}

    def visit(self, node: ir.Node) -> None:
        if _is(node, "NonZero") and _source(known(node.inputs[0])) is self._mask:
            rank = self._dense.rank
            entries = np.array([[Coordinate(axis)] for axis in range(rank)], dtype=object)
            self._add(node, Facts((rank, Mark.COUNT), entries), self._dense.coordinates)
        elif node in self.readers:
            require(node.domain == "" and len(node.outputs) == 1)
            operands = [None if v is None else self._facts.get(v) or independent(v) for v in node.inputs]
            self._follow(Step(node, operands, self._draft.opset))
        self.readers.discard(node)

    def _follow(self, step: Step) -> None:
        node = step.node
        inputs = [None if value is None else self._twins.get(value, value) for value in node.inputs]
        if node.op_type == "ScatterND" and step[0].row_axis is None:
            require(step.mark is not Mark.TAINTED and step[1].row_axis == known(step[2].row_axis))
            self._draft.replace(node, self._dense.scatter(node, list(map(known, inputs)), step[0], step[1]))
            return
        facts = known(LAYOUT.get(node.op_type) or COMPUTE.get(node.op_type))(step)
        if node.op_type == "GatherND" and facts.rank <= 2 and self._dense.covers(step[0], step[1]):
            self._add(node, facts, self._dense.rows(known(inputs[0]), step[0].rank))
            return
        if node.op_type in _HARMLESS and step[1].mark is not Mark.FIXED:
            dtype = known(known(node.inputs[1]).dtype)
            if dtype.is_integer():
                require(step[1].mark is Mark.OWN and dtype in (ir.DataType.INT32, ir.DataType.INT64))
                harmless = self._draft.constant(_HARMLESS[node.op_type], dtype)
                inputs[1] = self._dense.guard(known(inputs[1]), step[1], harmless)
        self._add(node, facts, self._draft.copy(node, inputs)[0])

    def _add(self, node: ir.Node, facts: Facts, twin: ir.Value) -> None:
        (value,) = node.outputs
        readers = value.consumers()
        require(not value.is_graph_output() and all(reader.graph is self._graph for reader in readers))
        self._facts[value], self._twins[value] = facts, twin
        self.readers.update(readers)


def _is(node: ir.Node, op_type: str) -> bool:
    return node.domain == "" and node.op_type == op_type


def _source(mask: ir.Value) -> ir.Value:
    """The mask before the steps that change neither its shape nor which elements it selects."""
    while (node := mask.producer()) is not None and node.inputs and (earlier := node.inputs[0]) is not None:
        shaped = earlier.shape is not None and mask.shape is not None
        same_shape = _is(node, "Expand") and shaped and extents(earlier) == extents(mask)
        from_bool = _is(node, "Cast") and earlier.dtype == ir.DataType.BOOL
        if not (same_shape or from_bool or _is(node, "Identity")):
            break
        mask = earlier
    return mask


def _rewrite(first: ir.Node, draft: Draft) -> None:
    region = _Region(first, draft)
    for node in draft.onward:
        region.visit(node)
        if not region.readers:
            return
    raise NoMatchError


MASKED_ROWS = Rule(
    "masked_rows",
    "Work on the elements that a mask selects now runs on all of them, and the mask picks the results.",
    ("always",),
    ("NonZero",),
    _rewrite,
)
