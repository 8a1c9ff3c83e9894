"""Reports, diffs and jobs as short tables."""

from __future__ import annotations

import heapq
import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from rich.text import Text

from seamline.cli.terminal import show, show_table, toned
from seamline.report import choice, wording
from seamline.report.causes import causes
from seamline.report.headline import CANDIDATE_TONES, facts, next_steps, status, verification_sentence
from seamline.schema.diff import Diff, InterfaceChange
from seamline.schema.job import Job
from seamline.schema.manifest import REMAINDER, Partition
from seamline.schema.report import Report

_ROWS = 12
_STATE_TONES = {"succeeded": "good", "failed": "bad", "cancelled": "warn"}
_FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "kind": ("Kind", str),
    "flop_share": ("Work accelerated", wording.percent),
    "engines": ("Engines", str),
    "fallback_nodes": ("Fallbacks", "{:,}".format),
    "precision": ("Precision", str),
    "verification": ("Verification", str),
    "max_abs_error": ("Largest error", wording.magnitude),
    "bundle_bytes": ("Bundle", wording.size),
    "latency_ms": ("Latency, p50", "{:.4g} ms".format),
    "device": ("Measured on", str),
}


def show_report(report: Report) -> None:
    label, tone = status(report)
    show()
    show(toned(f"{label}:", tone), report.summary.verdict)
    show()
    show_table(("", "", ""), [(f.label, toned(f.value, f.tone), toned(f.note, "dim")) for f in facts(report)])
    show()
    show(verification_sentence(report))
    for limitation in report.verification.limitations:
        show(toned("Limit:", "warn"), limitation)
    if report.choice:
        _show_candidates(report, report.choice.detail)
    _show_partitions(report.partitions)
    if found := causes(report):
        show()
        show_table(
            ("Fallback", "Nodes", "Work", "Operators"),
            [
                (c.reason, f"{len(c.fallbacks):,}", wording.percent(c.flop_share), c.operators())
                for c in found
            ],
        )
    if steps := next_steps(report):
        show()
    for step in steps:
        show(toned("Next:", "bold"), step)
    if report.gates:
        show()
        results = {True: toned("passed", "good"), False: toned("FAILED", "bad")}
        show_table(("Gate", "Result", "Why"), [(g.gate, results[g.passed], g.detail) for g in report.gates])


def _show_candidates(report: Report, detail: str) -> None:
    rows: list[tuple[str | Text, ...]] = [
        (wording.clip(name, 60), toned(outcome, CANDIDATE_TONES.get(outcome, "plain")), *figures)
        for name, outcome, *figures in choice.rows(report)
    ]
    show()
    show_table(choice.HEADERS, rows)
    show(detail)
    for each in report.candidates:
        if each.failure:
            show(toned(f"{wording.clip(each.name, 60)}:", "bad"), wording.clip(each.failure.detail, 300))


def _show_partitions(partitions: Sequence[Partition]) -> None:
    total = sum(part.flops for part in partitions) or 1
    heaviest = heapq.nlargest(_ROWS, partitions, key=lambda part: (part.executor != REMAINDER, part.flops))
    shown = {part.id for part in heaviest}
    rows = [
        (
            part.id,
            part.executor,
            f"{len(part.nodes):,}",
            wording.percent(part.flops / total),
            wording.size(part.engine_bytes) if part.engine_bytes else "-",
            *([part.verification.level] if part.verification else []),
            wording.listing([op for op, _ in Counter(part.operators).most_common()], 3),
        )
        for part in partitions
        if part.id in shown
    ]
    show()
    verified = ["Verified"] if any(part.verification for part in partitions) else []
    show_table(("Partition", "Executor", "Nodes", "Work", "Engine", *verified, "Operators"), rows)
    if len(partitions) > len(rows):
        show(f"and {wording.count(len(partitions) - len(rows), 'more partition')}")


def show_diff(diff: Diff) -> None:
    rows = []
    for field, (label, write) in _FIGURES.items():
        values = [getattr(side, field) for side in (diff.before, diff.after)]
        if values != [None, None]:
            before, after = ("-" if value is None else write(value) for value in values)
            rows.append((label, before, toned(after, "bold" if before != after else "plain")))
    changes = [
        (
            change.name,
            *(wording.clip(json.dumps(v, ensure_ascii=False), 60) for v in (change.before, change.after)),
        )
        for change in (*diff.options, *diff.versions)
    ]
    show_table(("", "Before", "After"), [*rows, *changes])
    show()
    _show_interface(diff.interface)
    show()
    show(
        f"{wording.count(len(diff.moved), 'node')} moved, {len(diff.added_nodes):,} added, "
        f"{len(diff.removed_nodes):,} removed."
    )
    if diff.moved:
        moves = [(m.op_type or "-", m.before, m.after, m.reason or "-", m.node) for m in diff.moved[:25]]
        show_table(("Operator", "From", "To", "Reason", "Node"), moves)
        if len(diff.moved) > len(moves):
            show(f"and {len(diff.moved) - len(moves):,} more; --json lists them all")


def _show_interface(changes: Sequence[InterfaceChange]) -> None:
    if not changes:
        show("The inputs, outputs, ranges and targets are the same.")
        return
    rows = [
        (c.kind, c.name, c.before or "-", c.after or "-", toned("YES", "bad") if c.breaks else "no")
        for c in changes[:25]
    ]
    show_table(("Change", "Of", "Before", "After", "Breaks callers"), rows)
    if len(changes) > len(rows):
        show(f"and {len(changes) - len(rows):,} more; --json lists them all")


def show_jobs(jobs: Sequence[Job]) -> None:
    rows = [
        (
            job.id,
            toned(job.state, _STATE_TONES.get(job.state, "plain")),
            f"{job.created_at.astimezone():%Y-%m-%d %H:%M}",
            job.model_name,
            str(job.summary.engines) if job.summary else "-",
            wording.percent(job.summary.flop_share) if job.summary else "-",
            _labels(job),
        )
        for job in jobs
    ]
    show_table(("Job", "State", "Created", "Model", "Engines", "Work", "Labels"), rows)


def show_job(job: Job) -> None:
    rows = {
        "Job": job.id,
        "State": job.state
        if job.ended or not job.stage
        else f"{job.state}, {job.progress:.0%} ({job.stage})",
        "Model": job.model_name or job.model_id,
        "Created": f"{job.created_at.astimezone():%Y-%m-%d %H:%M:%S %Z}",
        "Labels": _labels(job),
        "Baseline": job.baseline_release or job.baseline_id,
        "Waiting for": job.waiting_for,
        "Error": job.error and f"{job.error.code}: {job.error.detail}",
    }
    show_table(("", ""), [(label, value) for label, value in rows.items() if value])


def _labels(job: Job) -> str:
    return " ".join(f"{name}={value}" for name, value in job.labels.items())
