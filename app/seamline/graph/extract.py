"""Copying some nodes of a model into a model of their own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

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
    source = analysis.model
    graph = ir.GraphView(
        region.inputs,
        region.outputs,
        nodes=region.nodes,
        initializers=region.constants,
        opset_imports=dict(source.opset_imports),
        name=name,
    ).clone()
    for node in graph:
        for value in node.outputs:
            value.shape = None
    for original, copy in zip(
        (*region.inputs, *region.outputs), (*graph.inputs, *graph.outputs), strict=True
    ):
        shape = analysis.describe(original).shape
        copy.shape = None if shape is None else ir.Shape(shape)
    # From IR 4 on, a weight need not be listed as an input.
    return ir.Model(graph, ir_version=max(source.ir_version, 4), producer_name="seamline")
