"""Handing out names that nothing else has."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._next: dict[str, int] = {}

    @classmethod
    def of(cls, graph: ir.Graph) -> Names:
        """Clear of every node and value in the graph, at any depth."""
        items: list[ir.Node | ir.Value] = []
        for each in (graph, *graph.subgraphs()):
            items += (*each.inputs, *each.initializers.values(), *each)
            items += (value for node in each for value in node.outputs)
        return cls(item.name or "" for item in items)

    def claim(self, wanted: str) -> str:
        """`wanted` if it is free, else `wanted_2`, `wanted_3` and so on."""
        name = wanted
        while name in self._taken:
            self._next[wanted] = self._next.get(wanted, 1) + 1
            name = f"{wanted}_{self._next[wanted]}"
        self._taken.add(name)
        return name
