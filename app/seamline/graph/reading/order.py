"""Putting a graph's nodes in an order in which they can run."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import onnx

from seamline.archives.members import listed
from seamline.errors import InvalidModelError


def topological_order(nodes: Sequence[onnx.NodeProto], producers: Sequence[Sequence[int]]) -> list[int]:
    """The order nearest to the given one. `producers[i]` are the nodes that node i reads from."""
    waiting = [len(sources) for sources in producers]
    consumers: list[list[int]] = [[] for _ in producers]
    for index, sources in enumerate(producers):
        for source in sources:
            consumers[source].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for consumer in consumers[order[-1]]:
            waiting[consumer] -= 1
            if not waiting[consumer]:
                heapq.heappush(ready, consumer)
    if len(order) < len(producers):
        cycle = listed(nodes[index].name for index in _cycle(producers, waiting))
        raise InvalidModelError(
            f"The graph has a cycle through the nodes {cycle}. A node cannot depend on its own output: "
            "write a recurrence as Loop or Scan."
        )
    return order


def _cycle(producers: Sequence[Sequence[int]], waiting: Sequence[int]) -> list[int]:
    """Each node that still waits does so on another, so walking back must come round."""
    path: dict[int, int] = {}
    index = next(index for index, count in enumerate(waiting) if count)
    while index not in path:
        path[index] = len(path)
        index = next(source for source in producers[index] if waiting[source])
    return list(path)[path[index] :][::-1]
