"""Finding few nodes to raise to FP32, in a bounded number of runs."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Mapping

_PATIENCE = 10
"""So many failures in a row mean that no few nodes are at fault: the tolerance is used up."""


def fewest_to_raise(
    ranks: Mapping[str, int], passes: Callable[[frozenset[str]], bool], max_runs: int
) -> frozenset[str]:
    """`ranks` has the nodes in running order. Those of a higher rank get the tolerance to spend first.

    `passes` judges a set of lowered nodes; it holds for none and fails for all. The search starts from
    none and lowers whole stretches of one rank, halving those that fail. So it can stop at any point
    with a set that has passed, and k culprits among n nodes cost about k log n runs.
    """
    names = sorted(ranks, key=lambda name: -ranks[name])
    stretches: list[tuple[int, int, int, int]] = []

    def push(start: int, end: int) -> None:
        heapq.heappush(stretches, (-ranks[names[start]], start - end, start, end))

    for _, group in itertools.groupby(range(len(names)), lambda index: ranks[names[index]]):
        indices = list(group)
        push(indices[0], indices[-1] + 1)
    lowered: frozenset[str] = frozenset()
    failed = {frozenset(names)}
    runs = in_a_row = 0
    while stretches and runs < max_runs and in_a_row < _PATIENCE:
        _, _, start, end = heapq.heappop(stretches)
        trial = lowered.union(names[start:end])
        if trial not in failed:
            runs += 1
            if passes(trial):
                lowered, in_a_row = trial, 0
                continue
            in_a_row += 1
            failed.add(trial)
        if end - start > 1:
            push(start, (start + end) // 2)
            push((start + end) // 2, end)
    return frozenset(names) - lowered
