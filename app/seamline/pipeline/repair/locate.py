"""Finding the shortest run of nodes that shows a builder's fault.

Failed builds are usually quick and successful ones slow, so the search tries small runs first:
around the nodes that the error names, then by halves.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

_RADII = (0, 2, 8, 32)
_NAMED_TRIED = 2

Fails = Callable[[Sequence[ir.Node]], bool]


@dataclass(frozen=True)
class Cause:
    nodes: Sequence[ir.Node]
    is_size: bool = False
    """Both halves build, and the whole ran out of time or memory."""


def locate(nodes: Sequence[ir.Node], error: str, fails: Fails, *, exhausted: bool) -> Cause:
    """`nodes` are known to fail together, by running out of time or memory if `exhausted`."""
    low, high = _around_named(nodes, error, fails) or (0, len(nodes))
    while high - low > 1:
        middle = (low + high) // 2
        if fails(nodes[low:middle]):
            high = middle
        elif fails(nodes[middle:high]):
            low = middle
        elif exhausted:
            return Cause(nodes[low:high], is_size=True)
        else:
            return Cause(_across(nodes, low, middle, high, fails))
    return Cause(nodes[low:high])


def _around_named(nodes: Sequence[ir.Node], error: str, fails: Fails) -> tuple[int, int] | None:
    def is_named(node: ir.Node) -> bool:
        name = node.name or ""
        return name in error and re.search(rf"(?<![\w/]){re.escape(name)}(?![\w/])", error) is not None

    named = [position for position, node in enumerate(nodes) if is_named(node)]
    for position in dict.fromkeys([*named[:1], *named[-1:]][:_NAMED_TRIED]):
        for radius in _RADII:
            low, high = max(0, position - radius), min(len(nodes), position + radius + 1)
            if high - low < len(nodes) and fails(nodes[low:high]):
                return low, high
    return None


def _across(nodes: Sequence[ir.Node], low: int, middle: int, high: int, fails: Fails) -> Sequence[ir.Node]:
    """The fault needs nodes on both sides of `middle`: grow a run outwards from there, then trim its ends."""
    radius = 1
    while middle - radius > low or middle + radius < high:
        start, end = max(low, middle - radius), min(high, middle + radius)
        if fails(nodes[start:end]):
            low, high = start, end
            break
        radius *= 4
    too_early = middle
    while high - too_early > 1:
        end = (too_early + high) // 2
        too_early, high = (too_early, end) if fails(nodes[low:end]) else (end, high)
    too_late = middle
    while too_late - low > 1:
        start = (low + too_late) // 2
        low, too_late = (start, too_late) if fails(nodes[start:high]) else (low, start)
    return nodes[low:high]
