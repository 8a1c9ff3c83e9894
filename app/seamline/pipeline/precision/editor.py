"""Making nodes whose names clash with none in a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from seamline.graph.edges import name_of
from seamline.graph.names import Names


class Editor:
    def __init__(self, graph: ir.Graph) -> None:
        graphs = [graph, *graph.subgraphs()]
        nodes = [node for inner in graphs for node in inner]
        values = [value for inner in graphs for value in (*inner.inputs, *inner.initializers.values())]
        values += [value for node in nodes for value in node.outputs]
        self._names = Names([*map(name_of, nodes), *map(name_of, values)])

    def name(self, wanted: str) -> str:
        return self._names.claim(wanted)

    def node(
        self,
        op_type: str,
        inputs: Sequence[ir.Value],
        wanted: str,
        dtype: ir.DataType,
        attributes: Mapping[str, int],
    ) -> ir.Node:
        """A node with one output, both under the same name. The caller inserts it."""
        name = self.name(wanted)
        output = ir.Value(name=name, type=ir.TensorType(dtype))
        given = [ir.AttrInt64(key, value) for key, value in attributes.items()]
        return ir.Node("", op_type, inputs, given, outputs=[output], name=name)
