"""`partitioned.onnx`: the whole model in one file, with each accelerated partition as a local function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from seamline.graph.edges import name_of
from seamline.graph.names import Names
from seamline.schema.manifest import REMAINDER

DOMAIN = "seamline"
_FIRST_IR_WITH_FUNCTIONS = 8


@dataclass(frozen=True)
class Piece:
    id: str
    executor: str
    model: ir.Model


def assemble(source: ir.Model, pieces: Sequence[Piece]) -> ir.Model:
    """`source` gives the inputs, the outputs and the metadata. Nothing that is passed in changes."""
    opsets = dict(source.opset_imports)
    for piece in pieces:
        if piece.executor == REMAINDER:
            opsets |= piece.model.opset_imports
    inputs = [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in source.graph.inputs]
    graph = ir.Graph(inputs, [], nodes=[], name=source.graph.name, opset_imports=opsets)
    assembly = _Assembly(graph, pieces)
    functions = []
    for piece in pieces:
        if piece.executor == REMAINDER:
            assembly.inline(piece.model.graph.clone())
        else:
            functions.append(assembly.call(piece))
    for declared in source.graph.outputs:
        value = assembly.values[name_of(declared)]
        value.type, value.shape = declared.type, declared.shape
        graph.outputs.append(value)
    versions = (_FIRST_IR_WITH_FUNCTIONS, source.ir_version, *(piece.model.ir_version for piece in pieces))
    return ir.Model(
        graph,
        ir_version=max(versions),
        producer_name="seamline",
        doc_string=source.doc_string,
        model_version=source.model_version,
        metadata_props=dict(source.metadata_props),
        functions=functions,
    )


class _Assembly:
    def __init__(self, graph: ir.Graph, pieces: Sequence[Piece]) -> None:
        self._graph = graph
        self.values = {name_of(value): value for value in graph.inputs}
        self._weights: dict[tuple[str, int], ir.Value] = {}
        nodes = [node for piece in pieces for node in piece.model.graph.all_nodes()]
        self._names = Names((*self.values, *(name_of(value) for node in nodes for value in node.outputs)))
        self._node_names = Names(map(name_of, nodes))

    def inline(self, part: ir.Graph) -> None:
        weights = list(part.initializers.values())
        outputs = list(part.outputs)
        part.outputs.clear()
        for value in part.inputs:
            value.replace_all_uses_with(self.values[name_of(value)])
        for value in weights:
            value.replace_all_uses_with(shared := self._weight(value))
            if value in outputs:
                self.values[name_of(value)] = shared
        nodes = list(part)
        part.remove(nodes)
        for node in nodes:
            # A repeated node is already here, as its first copy or behind a function.
            if all(value.name in self.values for value in node.outputs if value.name):
                for value in filter(name_of, node.outputs):
                    value.replace_all_uses_with(self.values[name_of(value)])
                continue
            self._graph.append(node)
            for value in filter(name_of, node.outputs):
                if value.name in self.values:
                    value.name = self._names.claim(name_of(value))
                value.shape = None
                self.values[name_of(value)] = value

    def call(self, piece: Piece) -> ir.Function:
        """Weights are passed in, since a function can hold neither initializers nor external data."""
        body = piece.model.graph.clone()
        weights = list(body.initializers.values())
        arguments = [*(self.values[name_of(value)] for value in body.inputs), *map(self._weight, weights)]
        body.initializers.clear()
        for value in weights:
            value.const_value = None
        body.inputs.extend(weights)
        results = [ir.Value(name=value.name, type=value.type) for value in body.outputs]
        name = self._node_names.claim(piece.id)
        self._graph.append(ir.Node(DOMAIN, piece.id, arguments, outputs=results, name=name))
        self._graph.opset_imports[DOMAIN] = 1
        self.values |= {name_of(value): value for value in results}
        function = ir.Function(DOMAIN, piece.id, graph=body, attributes=())
        function.metadata_props["executor"] = piece.executor
        return function

    def _weight(self, value: ir.Value) -> ir.Value:
        """One copy of a weight that several partitions share."""
        key = name_of(value), id(value.const_value)
        if key not in self._weights:
            name = self._names.claim(name_of(value))
            self._weights[key] = ir.Value(
                name=name, type=value.type, shape=value.shape, const_value=value.const_value
            )
            self._graph.register_initializer(self._weights[key])
        return self._weights[key]
