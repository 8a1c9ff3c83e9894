"""Fallbacks grouped by what caused them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from seamline.report.wording import listing
from seamline.schema.report import REMEDIES, Fallback, Report

_TITLES = {
    "data_dependent_shape": "The shape depends on data",
    "unsupported": "The backend refuses the operator",
    "unsupported_type": "The backend refuses the tensor type",
    "not_listed": "Not on the list of operators",
    "excluded": "Excluded by the options",
    "unknown_shape": "A shape has no known bound",
    "too_small": "The partition would be too small",
    "not_worth_it": "Too little work for an engine",
    "constant": "A constant for other fallbacks",
    "vetoed": "The backend declined the partition",
    "build_failed": "The build failed",
    "repair_budget": "The repair budget ran out",
    "wrong_results": "The engine gave wrong results",
    "slower": "Slower as an engine",
}


@dataclass(frozen=True)
class Cause:
    reason: str
    fallbacks: tuple[Fallback, ...]
    flop_share: float

    @property
    def title(self) -> str:
        return _TITLES.get(self.reason, self.reason)

    @property
    def remedy(self) -> str:
        """A plugin's own reason has no remedy on file, so its explanation stands in."""
        return REMEDIES.get(self.reason, self.fallbacks[0].detail)

    def by_operator(self) -> list[list[Fallback]]:
        groups = defaultdict(list)
        for fallback in self.fallbacks:
            groups[fallback.op_type].append(fallback)
        return list(groups.values())

    def operators(self, shown: int = 4) -> str:
        groups = [(alike[0].op_type, len(alike)) for alike in self.by_operator()]
        return listing([op if number == 1 else f"{op} ({number:,})" for op, number in groups], shown)


def causes(report: Report) -> list[Cause]:
    """Obstacles come before the nodes that merely follow them; within each, the most work comes first."""
    groups = defaultdict(list)
    for fallback in report.fallbacks:
        groups[fallback.reason].append(fallback)
    found = [
        Cause(
            reason,
            tuple(sorted(fallbacks, key=lambda fallback: -fallback.flops)),
            sum(fallback.flops for fallback in fallbacks) / (report.summary.flops or 1),
        )
        for reason, fallbacks in groups.items()
    ]
    return sorted(found, key=lambda c: (c.reason in ("too_small", "not_worth_it", "constant"), -c.flop_share))
