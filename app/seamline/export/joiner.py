"""Joining partitions into one graph. A tensor that crosses a cut keeps its name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from seamline.graph.edges import name_of
from seamline.graph.names import Names


class Joiner:
    """Takes partitions in running order. `crossing` names the outputs of them all."""

    def __init__(self, inputs: Sequence[ir.Value], crossing: Iterable[str], name: str | None) -> None:
        self.graph = ir.Graph(inputs, [], nodes=[], name=name)
        self.values = {name_of(value): value for value in inputs}
        """What later partitions can read."""
        self.names = Names((*self.values, *crossing))
        self._node_names = Names()
        self._weights: dict[tuple[str, int], ir.Value] = {}

    def extend(self, nodes: Sequence[ir.Node]) -> None:
        for node in nodes:
            node.name = self._node_names.claim(node.name or node.op_type)
        self.graph.extend(nodes)

    def add_node(self, node: ir.Node) -> None:
        """A node that stands for a whole partition."""
        self.extend([node])
        self.values |= {name_of(value): value for value in node.outputs}

    def inline(self, part: ir.Graph, read: Callable[[str], ir.Value]) -> dict[str, ir.Value]:
        """Move a partition's nodes in. Returns its outputs by name, which are yet to be published."""
        for value in part.inputs:
            value.replace_all_uses_with(read(name_of(value)))
        weights = {value: self.weight(value) for value in part.initializers.values()}
        outputs = {name_of(value): weights.get(value, value) for value in part.outputs}
        part.outputs.clear()
        for own, shared in weights.items():
            own.replace_all_uses_with(shared)
        # Partitions may repeat each other's nodes, and a subgraph may not shadow a name.
        nodes = list(part)
        inner = [value for node in part.all_nodes() for value in node.outputs]
        for body in part.subgraphs():
            inner += dict.fromkeys((*body.inputs, *body.initializers.values()))
        part.remove(nodes)
        for value in inner:
            value.name = value.name and self.names.claim(value.name)
        self.extend(nodes)
        return outputs

    def publish(self, name: str, value: ir.Value) -> None:
        value.name = name
        self.values[name] = value

    def weight(self, value: ir.Value) -> ir.Value:
        """One copy of a weight that several partitions share."""
        key = name_of(value), id(value.const_value)
        if key not in self._weights:
            name = self.names.claim(name_of(value))
            self._weights[key] = ir.Value(
                name=name, type=value.type, shape=value.shape, const_value=value.const_value
            )
            self.graph.register_initializer(self._weights[key])
        return self._weights[key]
