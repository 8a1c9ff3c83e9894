"""Removing nodes without losing track of the uploaded nodes that they stood for."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from seamline.graph.edges import reads, with_nested
from seamline.graph.origins import add_origins, origins

Item = ir.Node | ir.Value


def detach(node: ir.Node) -> None:
    for inner in with_nested(node):
        for index in range(len(inner.inputs)):
            inner.replace_input_with(index, None)


class OriginTracker:
    """Who took whose place. Origins are worked out at the end, or a long chain would be quadratic."""

    def __init__(self) -> None:
        self._absorbed: dict[Item, list[Item]] = {}

    def absorb(self, heir: Item, items: Iterable[Item]) -> None:
        self._absorbed.setdefault(heir, []).extend(items)

    def note_inputs(self, node: ir.Node) -> None:
        """Call before a node is detached: what only it read may go with it."""
        self.absorb(node, [value.producer() or value for value in reads(node)])

    def settle(self, graph: ir.Graph) -> None:
        """Give each survivor in the main graph the origins of what went into it."""
        found = {heir: self._inherited(heir, graph) for heir in self._absorbed if _lives(heir, graph)}
        for heir, names in found.items():
            if names:
                add_origins(heir, names)

    def _inherited(self, heir: Item, graph: ir.Graph) -> list[str]:
        """A constant stands for all that it was computed from; a node only for what is gone."""
        names: list[str] = []
        seen = {heir}
        stack = list(self._absorbed[heir])
        while stack:
            item = stack.pop()
            if item in seen:
                continue
            seen.add(item)
            if _lives(item, graph) and not (isinstance(item, ir.Value) and isinstance(heir, ir.Value)):
                continue
            names += reversed(origins(item))
            stack += self._absorbed.get(item, ())
        return names[::-1]


def _lives(item: Item, graph: ir.Graph) -> bool:
    return item.graph is graph
