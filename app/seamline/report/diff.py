"""What changed between two reports. Nodes are matched by their names in the uploaded models."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from pydantic import JsonValue

from seamline.report.interface import interface_changes
from seamline.schema.diff import Change, Diff, Figures, Move
from seamline.schema.manifest import REMAINDER
from seamline.schema.report import Report


def compare(before: Report, after: Report) -> Diff:
    old, new = _executors(before), _executors(after)
    fallbacks = {fallback.node: fallback for fallback in (*before.fallbacks, *after.fallbacks)}
    moved = []
    for node, executor in new.items():
        if old.get(node, executor) != executor:
            fallback = fallbacks.get(node)
            op_type, reason = (fallback.op_type, fallback.reason) if fallback else (None, None)
            moved.append(Move(node=node, op_type=op_type, before=old[node], after=executor, reason=reason))
    known_before, known_after = {*old, *before.unused_nodes}, {*new, *after.unused_nodes}
    return Diff(
        before=figures(before),
        after=figures(after),
        interface=interface_changes(before, after),
        moved=tuple(moved),
        added_nodes=tuple(node for node in (*new, *after.unused_nodes) if node not in known_before),
        removed_nodes=tuple(node for node in (*old, *before.unused_nodes) if node not in known_after),
        options=tuple(_changes(before.options, after.options)),
        versions=tuple(_changes(before.versions, after.versions)),
    )


def figures(report: Report) -> Figures:
    bundles = [size for name, size in report.artifact_bytes.items() if name.startswith("bundle")]
    measured = report.measurement
    return Figures(
        model_name=report.model_name,
        source_sha256=report.source_sha256,
        kind=report.kind,
        engines=report.summary.engines,
        flop_share=report.summary.flop_share,
        fallback_nodes=len(report.fallbacks),
        precision=report.precision.achieved,
        verification=report.verification.outcome,
        max_abs_error=report.verification.max_abs_error,
        bundle_bytes=max(bundles, default=None),
        latency_ms=measured.latency.p50_ms if measured else None,
        device=measured.device.name if measured else None,
    )


def _executors(report: Report) -> dict[str, str]:
    executors = {node: partition.executor for partition in report.partitions for node in partition.nodes}
    return executors | {fallback.node: REMAINDER for fallback in report.fallbacks}


def _changes(before: Mapping[str, JsonValue], after: Mapping[str, JsonValue]) -> Iterator[Change]:
    pending: list[tuple[tuple[str, ...], JsonValue, JsonValue]] = [((), dict(before), dict(after))]
    while pending:
        path, old, new = pending.pop()
        if isinstance(old, dict) and isinstance(new, dict):
            keys = sorted(old.keys() | new.keys(), reverse=True)
            pending += [((*path, key), old.get(key), new.get(key)) for key in keys]
        elif old != new:
            yield Change(name=".".join(path), before=old, after=new)
