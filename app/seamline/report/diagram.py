"""Lays out the partitions as rows in running order, joined by the tensors that cross between them."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from dataclasses import dataclass

from seamline.schema.manifest import REMAINDER, Partition
from seamline.schema.report import Report

_PARTITIONS_SHOWN = 24
_LANES = 6


@dataclass(frozen=True)
class Line:
    """One row's piece of the line that carries a producer's tensors. Lane 0 runs through the dots."""

    lane: int
    above: bool
    below: bool
    touches: bool


@dataclass(frozen=True)
class Row:
    """One partition, a run of light ones, or (with none) the model's inputs or outputs."""

    partitions: tuple[Partition, ...]
    share: float
    lines: tuple[Line, ...]

    @property
    def style(self) -> str:
        kinds = {"remainder" if part.executor == REMAINDER else "engine" for part in self.partitions}
        return kinds.pop() if len(kinds) == 1 else "plain"


@dataclass(frozen=True)
class Diagram:
    rows: tuple[Row, ...]
    lanes: int
    lines_left_out: int
    producers: dict[str, str]
    consumers: dict[str, list[str]]


def lay_out(report: Report) -> Diagram:
    groups = [(), *_grouped(report.partitions), ()]
    lines, left_out = _lines(_readers(report, groups), len(groups))
    total = sum(part.flops for part in report.partitions) or 1
    producers = {tensor.name: "inputs" for tensor in report.model.inputs}
    consumers = defaultdict(list)
    for part in report.partitions:
        producers.update({tensor.name: part.id for tensor in part.outputs})
        for tensor in part.inputs:
            consumers[tensor.name].append(part.id)
    for output in report.model.outputs:
        consumers[output.name].append("outputs")
    return Diagram(
        rows=tuple(
            Row(group, sum(part.flops for part in group) / total, tuple(pieces))
            for group, pieces in zip(groups, lines, strict=True)
        ),
        lanes=max((line.lane for pieces in lines for line in pieces), default=0),
        lines_left_out=left_out,
        producers=producers,
        consumers=dict(consumers),
    )


def _grouped(partitions: tuple[Partition, ...]) -> list[tuple[Partition, ...]]:
    """The heaviest partitions stand alone, and those between two of them share a row."""
    heavy = {part.id for part in heapq.nlargest(_PARTITIONS_SHOWN, partitions, key=lambda part: part.flops)}
    runs = itertools.groupby(partitions, key=lambda part: part.id if part.id in heavy else None)
    return [tuple(run) for _, run in runs]


def _readers(report: Report, groups: list[tuple[Partition, ...]]) -> dict[int, set[int]]:
    """For each row, the later rows that read its tensors."""
    made_in = {tensor.name: 0 for tensor in report.model.inputs}
    made_in |= {out.name: row for row, group in enumerate(groups) for part in group for out in part.outputs}
    reads = [(row, t.name) for row, group in enumerate(groups) for part in group for t in part.inputs]
    reads += [(len(groups) - 1, tensor.name) for tensor in report.model.outputs]
    readers = defaultdict(set)
    for row, name in reads:
        if made_in.get(name, row) < row:
            readers[made_in[name]].add(row)
    return readers


def _lines(readers: dict[int, set[int]], rows: int) -> tuple[list[list[Line]], int]:
    lines: list[list[Line]] = [[] for _ in range(rows)]
    free_from = [0] * (_LANES + 1)
    left_out = 0
    for first, reading in sorted(readers.items()):
        if first + 1 in reading:
            lines[first].append(Line(0, above=False, below=True, touches=False))
            lines[first + 1].append(Line(0, above=True, below=False, touches=False))
        far = reading - {first + 1}
        if not far:
            continue
        lane = next((lane for lane in range(1, _LANES + 1) if free_from[lane] <= first), None)
        if lane is None:
            left_out += 1
            continue
        last = free_from[lane] = max(far)
        for row in range(first, last + 1):
            lines[row].append(Line(lane, row > first, row < last, touches=row == first or row in far))
    return lines, left_out
