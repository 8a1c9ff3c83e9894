"""Follows a NonZero to the scatters that end its selection, proving on the way that rows are independent."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from seamline.backends.tensorrt.rewrites.masks.compute import COMPUTE
from seamline.backends.tensorrt.rewrites.masks.dense import Dense
from seamline.backends.tensorrt.rewrites.masks.facts import Coordinate, Facts, Mark, independent, uniform
from seamline.backends.tensorrt.rewrites.masks.layout import LAYOUT
from seamline.backends.tensorrt.rewrites.masks.spelling import (
    is_op,
    plain_mask,
    prefix_scatter,
    widened_scatter,
)
from seamline.backends.tensorrt.rewrites.masks.step import Step
from seamline.graph.draft import Draft, NoMatchError, known, require
from seamline.graph.rewrite import Rule

# Rows that were not selected may hold anything. These operators can fail on an integer second operand,
# so in those rows they get this one instead.
_HARMLESS = {"Gather": 0, "GatherElements": 0, "GatherND": 0, "Div": 1, "Mod": 1}


class _MaskedNodes:
    """The nodes between the NonZeros of one mask and its scatters, with their dense forms."""

    def __init__(self, first: ir.Node, draft: Draft) -> None:
        self._draft = draft
        self._graph = first.graph
        self._mask = plain_mask(known(first.inputs[0]))
        self._dense = Dense(self._mask, draft)
        self._facts: dict[ir.Value, Facts] = {}
        self._dense_of: dict[ir.Value, ir.Value] = {}
        self._unflattened: dict[ir.Node, ir.Value] = {}
        self.readers = {first}

    def visit(self, node: ir.Node) -> None:
        if is_op(node, "NonZero") and plain_mask(known(node.inputs[0])) is self._mask:
            entries = np.array([[Coordinate(axis)] for axis in range(self._dense.rank)], dtype=object)
            self._add(node, Facts((len(entries), Mark.COUNT), entries), self._dense.coordinates)
        elif node in self._unflattened:
            self._scatter_rows(node, self._unflattened[node])
        elif node in self.readers:
            require(node.domain == "" and len(node.outputs) == 1)
            operands = [None if v is None else self._facts.get(v) or independent(v) for v in node.inputs]
            self._follow(Step(node, operands, self._draft.opset))
        self.readers.discard(node)

    def _follow(self, step: Step) -> None:
        node = step.node
        inputs = [None if value is None else self._dense_of.get(value, value) for value in node.inputs]
        if node.op_type == "ScatterND" and step[0].row_axis is None:
            require(step.mark is not Mark.TAINTED and step[1].row_axis == known(step[2].row_axis))
            self._draft.replace(node, self._dense.scatter(node, list(map(known, inputs)), step[0], step[1]))
            return
        if node.op_type == "Reshape" and _flattens_rows(step):
            scatter = widened_scatter(node, self._mask)
            self._unflattened[scatter] = known(node.inputs[0])
            self.readers.add(scatter)
            return
        if node.op_type == "Slice" and _takes_one_for_each_row(step):
            prefix_scatter(node)
            self._add(node, uniform([Mark.COUNT], Mark.OWN), self._dense.deal(known(inputs[0]), node))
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

    def _scatter_rows(self, node: ir.Node, rows: ir.Value) -> None:
        base, rank = known(node.inputs[0]), self._dense.rank
        data, updates = independent(base), self._facts[rows]
        require(base not in self._facts and updates.mark is not Mark.TAINTED)
        require(updates.shape[1:] == data.shape[rank:])
        indices = Facts((Mark.COUNT, rank), np.array([[*map(Coordinate, range(rank))]], dtype=object))
        inputs = [base, self._draft.op("Transpose", self._dense.coordinates), self._dense_of[rows]]
        self._draft.replace(node, self._dense.scatter(node, inputs, data, indices))

    def _add(self, node: ir.Node, facts: Facts, dense: ir.Value) -> None:
        (value,) = node.outputs
        readers = value.consumers()
        require(not value.is_graph_output() and all(reader.graph is self._graph for reader in readers))
        self._facts[value], self._dense_of[value] = facts, dense
        self.readers.update(readers)


def _flattens_rows(step: Step) -> bool:
    wide = any(extent != 1 for extent in step[0].shape[1:])
    return step[0].row_axis == 0 and wide and step[1].vector() == [-1]


def _takes_one_for_each_row(step: Step) -> bool:
    outside = step[0].rank == 1 and step[0].row_axis is None and step[0].mark is Mark.FIXED
    return outside and step[2].vector() == [Mark.COUNT]


def _rewrite(first: ir.Node, draft: Draft) -> None:
    masked = _MaskedNodes(first, draft)
    for node in draft.onward:
        masked.visit(node)
        if not masked.readers:
            return
    raise NoMatchError


MASKED_ROWS = Rule(
    "masked_rows",
    "Work on the elements that a mask selects now runs on all of them, and the mask picks the results.",
    ("always",),
    ("NonZero",),
    _rewrite,
)
