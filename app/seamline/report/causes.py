"""Fallbacks grouped by what caused them."""

from __future__ import annotations

from collections import Counter, defaultdict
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
        """For a plugin's own reason, its explanations stand in."""
        details = list(dict.fromkeys(fallback.detail for fallback in self.fallbacks))
        return reason_for(self.reason).remedy or listing(details, 2)

    def alike(self) -> list[list[Fallback]]:
        """Nodes of one operator that fall back with the same words."""
        groups = defaultdict(list)
        for fallback in self.fallbacks:
            groups[fallback.op_type, fallback.detail].append(fallback)
        return list(groups.values())

    def operators(self, shown: int = 4) -> str:
        groups = Counter(fallback.op_type for fallback in self.fallbacks).items()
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
