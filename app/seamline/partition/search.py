"""Ordering nodes into the fewest stages, each of one kind. Linear in nodes and edges.

Nodes are the integers of a topological order. A node's stage is never before a producer's, so the
stages cannot wait on each other, whatever the graph.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

REMAINDER = 0
"""The kind of the nodes that no backend took."""

_EXACT_NODES = 64
_EXACT_STATES = 5000


@dataclass(frozen=True)
class Problem:
    kinds: Sequence[int]
    producers: Sequence[Collection[int]]
    fences: Collection[tuple[int, int]] = frozenset()
    """Edges, also among `producers`, whose ends must lie in different stages."""


@dataclass(frozen=True)
class Stages:
    kinds: Sequence[int]
    """Of each stage."""
    earliest: Sequence[int]
    latest: Sequence[int]
    """Putting all nodes at their earliest stage is valid, and so is putting all at their latest."""


def search(problem: Problem) -> Stages:
    consumers: list[list[int]] = [[] for _ in problem.kinds]
    for node, producers in enumerate(problem.producers):
        for producer in producers:
            consumers[producer].append(node)
    present = sorted(set(problem.kinds))
    # With two kinds and no fences, only the first stage is a choice, so trying each is exact.
    has_choices = len(present) > 2 or bool(problem.fences)
    urgency = _stages_ahead(problem, consumers) if has_choices else [0] * len(consumers)
    openings = {kind for kind, own in zip(problem.kinds, problem.producers, strict=True) if not own}
    candidates = [_sweep(problem, consumers, urgency, [first]) for first in sorted(openings)]
    if has_choices and len(problem.kinds) <= _EXACT_NODES:
        candidates.append(_sweep(problem, consumers, urgency, _shortest_order(problem, present)))
    kinds, earliest = min(candidates, key=lambda found: _size(found[0]), default=([], []))
    return Stages(kinds, earliest, _latest(problem, consumers, kinds))


def _size(kinds: Sequence[int]) -> tuple[int, int]:
    return len(kinds), sum(kind != REMAINDER for kind in kinds)


def _stages_ahead(problem: Problem, consumers: Sequence[Sequence[int]]) -> list[int]:
    kinds, fences = problem.kinds, problem.fences
    ahead = [0] * len(kinds)
    for node in reversed(range(len(kinds))):
        for consumer in consumers[node]:
            apart = kinds[consumer] != kinds[node] or (bool(fences) and (node, consumer) in fences)
            ahead[node] = max(ahead[node], ahead[consumer] + apart)
    return ahead


def _sweep(
    problem: Problem, consumers: Sequence[Sequence[int]], urgency: Sequence[int], opening: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Each stage takes all that is ready of its kind. After `opening`, the most urgent kind goes next."""
    kinds, fences = problem.kinds, problem.fences
    waiting = [len(producers) for producers in problem.producers]
    ready: dict[int, list[int]] = {kind: [] for kind in sorted(set(kinds))}
    for node, count in enumerate(waiting):
        if not count:
            ready[kinds[node]].append(node)
    most_urgent = {kind: max((urgency[node] for node in nodes), default=-1) for kind, nodes in ready.items()}
    fenced_at = [-1] * len(kinds)
    order: list[int] = []
    stage_of = [0] * len(kinds)
    forced = deque(opening)
    while any(ready.values()):
        kind = forced.popleft() if forced else max(most_urgent, key=most_urgent.__getitem__)
        stack, ready[kind], most_urgent[kind], stage = ready[kind], [], -1, len(order)
        if stack:
            order.append(kind)
        while stack:
            node = stack.pop()
            stage_of[node] = stage
            for consumer in consumers[node]:
                if fences and (node, consumer) in fences:
                    fenced_at[consumer] = stage
                waiting[consumer] -= 1
                if waiting[consumer]:
                    continue
                if kinds[consumer] == kind and fenced_at[consumer] != stage:
                    stack.append(consumer)
                else:
                    ready[kinds[consumer]].append(consumer)
                    most_urgent[kinds[consumer]] = max(most_urgent[kinds[consumer]], urgency[consumer])
    return order, stage_of


def _shortest_order(problem: Problem, present: Sequence[int]) -> list[int]:
    """Breadth first over the sets of placed nodes. The general problem is NP-hard, hence the bounds."""
    needs = [sum(1 << producer for producer in producers) for producers in problem.producers]
    needs_before = [0] * len(needs)
    for producer, consumer in problem.fences:
        needs_before[consumer] |= 1 << producer
    everything = (1 << len(needs)) - 1
    orders: dict[int, list[int]] = {0: []}
    queue = deque([0])
    while queue and len(orders) < _EXACT_STATES and everything not in orders:
        before = queue.popleft()
        for kind in present:
            placed = before
            for node, own in enumerate(problem.kinds):
                if own == kind and not needs[node] & ~placed and not needs_before[node] & ~before:
                    placed |= 1 << node
            if placed not in orders:
                orders[placed] = [*orders[before], kind]
                queue.append(placed)
    return orders.get(everything, [])


def _latest(problem: Problem, consumers: Sequence[Sequence[int]], order: Sequence[int]) -> list[int]:
    last_of_kind: dict[int, list[int]] = {kind: [] for kind in order}
    for stage, own in enumerate(order):
        for kind, stages in last_of_kind.items():
            stages.append(stage if kind == own else stages[-1] if stages else -1)
    fences = problem.fences
    latest = [0] * len(problem.kinds)
    for node in reversed(range(len(latest))):
        limit = len(order) - 1
        for consumer in consumers[node]:
            limit = min(limit, latest[consumer] - (bool(fences) and (node, consumer) in fences))
        latest[node] = last_of_kind[problem.kinds[node]][limit]
    return latest
