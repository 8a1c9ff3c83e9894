"""Copying some nodes of a model into a model of their own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import cast

import onnx_ir as ir

from seamline.graph.analysis import Analysis
from seamline.graph.edges import reads


@dataclass(frozen=True, eq=False)
class Region:
    """Nodes in an order that can run, and the values that cross their border, each once."""

    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]
    constants: tuple[ir.Value, ...]


def region_of(nodes: Sequence[ir.Node], outputs: Iterable[ir.Value]) -> Region:
    outputs = tuple(dict.fromkeys(outputs))
    made = {value for node in nodes for value in node.outputs}
    needed = dict.fromkeys(value for node in nodes for value in reads(node))
    outside = [value for value in needed | dict.fromkeys(outputs) if value not in made]
    inputs = [value for value in outside if not value.is_initializer()]
    # The model's own inputs come first, in the model's order.
    own = [value for value in inputs if value.is_graph_input()]
    if len(own) > 1 and own[0].graph is not None:
        own = [value for value in own[0].graph.inputs if value in needed]
    return Region(
        nodes=tuple(nodes),
        inputs=(*own, *(value for value in inputs if not value.is_graph_input())),
        outputs=outputs,
        constants=tuple(value for value in outside if value.is_initializer()),
    )


def extract(region: Region, analysis: Analysis, name: str) -> ir.Model:
    """A standalone model that shares the weights. Only its inputs and outputs declare shapes."""
    graph = _view(region, region.inputs, region.outputs, analysis, name).clone()
    for node in graph:
        for value in node.outputs:
            value.shape = None
    for original, copy in zip(
        (*region.inputs, *region.outputs), (*graph.inputs, *graph.outputs), strict=True
    ):
        copy.shape = _declared_shape(original, analysis)
    return _model(graph, analysis)


def view(region: Region, analysis: Analysis, name: str) -> ir.Model:
    """`extract` without the copying, only for writing out at once: its nodes are the original's."""
    inputs, outputs = (
        [
            ir.Value(name=value.name, type=value.type, shape=_declared_shape(value, analysis))
            for value in border
        ]
        for border in (region.inputs, region.outputs)
    )
    return _model(cast(ir.Graph, _view(region, inputs, outputs, analysis, name)), analysis)


def _view(
    region: Region, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], analysis: Analysis, name: str
) -> ir.GraphView:
    opsets = dict(analysis.model.opset_imports)
    return ir.GraphView(
        inputs, outputs, nodes=region.nodes, initializers=region.constants, opset_imports=opsets, name=name
    )


def _declared_shape(value: ir.Value, analysis: Analysis) -> ir.Shape | None:
    shape = analysis.describe(value).shape
    return None if shape is None else ir.Shape(shape)


def _model(graph: ir.Graph, analysis: Analysis) -> ir.Model:
    # From IR 4 on, a weight need not be listed as an input.
    return ir.Model(graph, ir_version=max(analysis.model.ir_version, 4), producer_name="seamline")
