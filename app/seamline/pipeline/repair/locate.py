"""Finding the shortest run of nodes that shows a builder's fault.

Failed builds are usually quick and successful ones slow, so the search tries small runs first:
around the nodes that the error names, by name or by operator, then by halves.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

_RADII = (0, 2, 8, 32, 64)
# A shorter operator's name, or a commoner operator, is in an error by chance.
_SHORTEST_OPERATOR = 4
_MOST_OF_AN_OPERATOR = 16

Fails = Callable[[Sequence[ir.Node]], bool]


@dataclass(frozen=True)
class Cause:
    nodes: Sequence[ir.Node]
    is_size: bool = False
    """Both halves build, and the whole ran out of time or memory."""


def locate(nodes: Sequence[ir.Node], error: str, fails: Fails, *, exhausted: bool) -> Cause:
    """`nodes` are known to fail together, by running out of time or memory if `exhausted`."""
    low, high = _around_suspects(nodes, error, fails) or (0, len(nodes))
    if high < len(nodes) and not exhausted and high - low > 1 and not fails(nodes[low : high - 1]):
        return Cause(nodes[_latest_start(nodes, low, high, high, fails) : high])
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


def mentions(error: str, operator: str) -> bool:
    """As in 'resize_lowering.cpp'."""
    word = rf"(?<![a-z]){re.escape(operator.lower())}(?![a-z])"
    return len(operator) >= _SHORTEST_OPERATOR and re.search(word, error.lower()) is not None


def _suspects(nodes: Sequence[ir.Node], error: str) -> list[int]:
    """The first and the last of the nodes that the error names, or else of its rarest operator."""

    def is_named(node: ir.Node) -> bool:
        name = node.name or ""
        return name in error and re.search(rf"(?<![\w/]){re.escape(name)}(?![\w/])", error) is not None

    found = [position for position, node in enumerate(nodes) if is_named(node)]
    if not found:
        counts = reversed(Counter(node.op_type for node in nodes).most_common())
        rarest = next((op for op, n in counts if n <= _MOST_OF_AN_OPERATOR and mentions(error, op)), None)
        found = [position for position, node in enumerate(nodes) if node.op_type == rarest]
    return list(dict.fromkeys([*found[:1], *found[-1:]]))


def _around_suspects(nodes: Sequence[ir.Node], error: str, fails: Fails) -> tuple[int, int] | None:
    for position in _suspects(nodes, error):
        for radius in _RADII:
            low, high = max(0, position - radius), min(len(nodes), position + radius + 1)
            if high - low < len(nodes) and fails(nodes[low:high]):
                # A builder mostly stumbles over a node because of what leads to it.
                return low, position + 1 if fails(nodes[low : position + 1]) else high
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
    return nodes[_latest_start(nodes, low, middle, high, fails) : high]


def _latest_start(nodes: Sequence[ir.Node], low: int, too_late: int, high: int, fails: Fails) -> int:
    while too_late - low > 1:
        start = (low + too_late) // 2
        low, too_late = (start, too_late) if fails(nodes[start:high]) else (low, start)
    return low
