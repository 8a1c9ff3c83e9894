"""Spending the search's slack on smaller boundaries.

Each node that could run in several stages goes to its earliest or its latest. A late node forces
its consumers to be late too, and a tensor is free when all that touch it agree, so the best choice
is a closure of greatest weight, which a minimum cut finds.
"""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from seamline.partition.search import Problem, Stages

# A cut is not linear in time, so a larger tangle goes early or late as a whole.
_LARGEST_EXACT = 5000

Solved = dict[Hashable, Sequence[int]]


@dataclass(frozen=True)
class Link:
    """One tensor."""

    producer: int
    consumers: Sequence[int]
    size: int


@dataclass
class _Tangle:
    """Movable nodes whose choices bear on each other."""

    nodes: list[int] = field(default_factory=list)
    forces: list[tuple[int, int]] = field(default_factory=list)
    gains: list[tuple[int, tuple[int, ...]]] = field(default_factory=list)
    """Bytes saved when all of these nodes are late."""
    losses: list[tuple[int, tuple[int, ...]]] = field(default_factory=list)
    """Bytes lost when any of these nodes is late."""


def minimise_boundaries(
    problem: Problem, stages: Stages, links: Iterable[Link], solved: Solved | None = None
) -> list[int]:
    """The stage of each node. `solved` carries answers over to a later call, where most tangles recur."""
    solved = {} if solved is None else solved
    chosen = list(stages.earliest)
    for tangle in _untangle(_terms(problem, stages, links)):
        key = tuple(tangle.nodes), tuple(tangle.forces), tuple(tangle.gains), tuple(tangle.losses)
        if (late := solved.get(key)) is None:
            late = solved[key] = _late_nodes(tangle)
        for node in late:
            chosen[node] = stages.latest[node]
    return chosen


def _terms(problem: Problem, stages: Stages, links: Iterable[Link]) -> _Tangle:
    """All movable nodes, as one tangle."""
    early, late = stages.earliest, stages.latest
    whole = _Tangle([node for node, stage in enumerate(early) if stage != late[node]])
    free = set(whole.nodes)
    for consumer in whole.nodes:
        for producer in free.intersection(problem.producers[consumer]):
            if late[producer] + ((producer, consumer) in problem.fences) > early[consumer]:
                whole.forces.append((producer, consumer))
    for link in links if free else ():
        ends = (link.producer, *link.consumers)
        if link.size and link.consumers and (movable := tuple(node for node in ends if node in free)):
            if len({late[node] for node in ends}) == 1:
                whole.gains.append((link.size, movable))
            if len({early[node] for node in ends}) == 1:
                whole.losses.append((link.size, movable))
    return whole


def _untangle(whole: _Tangle) -> Iterable[_Tangle]:
    """The parts that can be decided apart."""
    parent = {node: node for node in whole.nodes}

    def find(node: int) -> int:
        while parent[node] != node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    for first, *others in (*whole.forces, *(nodes for _, nodes in (*whole.gains, *whole.losses))):
        for other in others:
            parent[find(other)] = find(first)
    tangles: dict[int, _Tangle] = defaultdict(_Tangle)
    for node in parent:
        tangles[find(node)].nodes.append(node)
    for force in whole.forces:
        tangles[find(force[0])].forces.append(force)
    for gain in whole.gains:
        tangles[find(gain[1][0])].gains.append(gain)
    for loss in whole.losses:
        tangles[find(loss[1][0])].losses.append(loss)
    return tangles.values()


def _late_nodes(tangle: _Tangle) -> Sequence[int]:
    gained, lost = (sum(size for size, _ in terms) for terms in (tangle.gains, tangle.losses))
    if not gained or not lost or not 1 < len(tangle.nodes) <= _LARGEST_EXACT:
        return tangle.nodes if gained > lost else ()
    network = _Network()
    unbounded = gained + 1
    for producer, consumer in tangle.forces:
        network.connect(producer, consumer, unbounded)
    for index, (size, nodes) in enumerate(tangle.gains):
        network.connect(_SOURCE, term := -3 - 2 * index, size)
        for node in nodes:
            network.connect(term, node, unbounded)
    for index, (size, nodes) in enumerate(tangle.losses):
        network.connect(term := -4 - 2 * index, _SINK, size)
        for node in nodes:
            network.connect(node, term, unbounded)
    return [node for node in network.source_side() if node >= 0]


_SOURCE, _SINK = -1, -2


class _Network:
    """Dinic's maximum flow. The libraries that have one are large, or limited to 32-bit capacities."""

    def __init__(self) -> None:
        self._room: dict[int, dict[int, int]] = defaultdict(dict)

    def connect(self, tail: int, head: int, capacity: int) -> None:
        self._room[tail][head] = self._room[tail].get(head, 0) + capacity
        self._room[head].setdefault(tail, 0)

    def source_side(self) -> Iterable[int]:
        while _SINK in (depth := self._depths()):
            self._saturate(depth)
        return depth

    def _depths(self) -> dict[int, int]:
        depth = {_SOURCE: 0}
        queue = deque([_SOURCE])
        while queue:
            tail = queue.popleft()
            for head, room in self._room[tail].items():
                if room and head not in depth:
                    depth[head] = depth[tail] + 1
                    queue.append(head)
        return depth

    def _saturate(self, depth: dict[int, int]) -> None:
        room = self._room
        onward = {
            tail: [head for head in room[tail] if depth.get(head) == at + 1] for tail, at in depth.items()
        }
        path = [_SOURCE]
        while path:
            tail = path[-1]
            if tail == _SINK:
                steps = list(itertools.pairwise(path))
                flow = min(room[a][b] for a, b in steps)
                for a, b in steps:
                    room[a][b] -= flow
                    room[b][a] += flow
                path = [_SOURCE]
            elif not onward[tail]:
                path.pop()
                if path:
                    onward[path[-1]].pop()
            elif room[tail][onward[tail][-1]]:
                path.append(onward[tail][-1])
            else:
                onward[tail].pop()
