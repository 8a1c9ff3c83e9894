"""Fallbacks grouped by what caused them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from seamline.report.reasons import reason_for
from seamline.report.wording import listing
from seamline.schema.report import Fallback, Report


@dataclass(frozen=True)
class Cause:
    reason: str
    fallbacks: tuple[Fallback, ...]
    flop_share: float

    @property
    def title(self) -> str:
        return reason_for(self.reason).title

    @property
    def remedy(self) -> str:
        """For a plugin's own reason, its explanation stands in."""
        return reason_for(self.reason).remedy or self.fallbacks[0].detail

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
    return sorted(found, key=lambda c: (not reason_for(c.reason).is_obstacle, -c.flop_share))
