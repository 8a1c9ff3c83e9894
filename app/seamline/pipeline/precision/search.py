"""Finding few nodes to raise to FP32, in a bounded number of runs."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Mapping


def fewest_to_raise(
    gains: Mapping[str, int], passes: Callable[[frozenset[str]], bool], max_runs: int
) -> frozenset[str]:
    """`gains` are the nodes in running order, with what each is worth in half precision.

    `passes` judges a set of lowered nodes; it holds for none and fails for all. The search starts from
    none and lowers whole stretches, halving those that fail, the most valuable first. So it can stop
    at any point with a set that has passed, and k culprits among n nodes cost about k log n runs.
    """
    names = list(gains)
    lowered: frozenset[str] = frozenset()
    failed = {frozenset(names)}
    stretches = [(0, 0, len(names))]
    runs = 0
    while stretches and runs < max_runs:
        _, start, end = heapq.heappop(stretches)
        trial = lowered.union(names[start:end])
        if trial not in failed:
            runs += 1
            if passes(trial):
                lowered = trial
                continue
            failed.add(trial)
        if end - start > 1:
            middle = (start + end) // 2
            for low, high in ((start, middle), (middle, end)):
                heapq.heappush(stretches, (-sum(gains[name] for name in names[low:high]), low, high))
    return frozenset(names) - lowered
