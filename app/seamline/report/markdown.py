"""`summary.md`: a report short enough for a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from seamline.report import wording
from seamline.report.causes import causes
from seamline.report.headline import facts, next_steps, status
from seamline.schema.report import Report

_ROWS = 12
_MARKS = {"good": "✅", "warn": "⚠️", "bad": "❌"}
_SYNTAX = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])|^[-+=#]")
# Forges link mentions, issue numbers, emoji and addresses whatever is escaped; a word joiner stops that.
_LINK_STARTS = re.compile(r"[@#!]|:(?=[\w/])|\bwww(?=\.)", re.IGNORECASE)


def render_markdown(report: Report) -> str:
    label, tone = status(report)
    name = f": {_text(report.model_name)}" if report.model_name else ""
    blocks = [f"### {_MARKS[tone]} {label}{name}"]
    if report.failure and report.failure.code != "gate_failed":
        blocks.append(_text(report.failure.detail))
    blocks.append(_text(report.summary.verdict))
    shown = facts(report)
    values = [f"{fact.value} ({fact.note})" if fact.note else fact.value for fact in shown]
    blocks.append(_table([fact.label for fact in shown], [values]))
    if report.gates:
        gates = sorted(report.gates, key=lambda gate: gate.passed)
        rows = [(gate.gate, "✅ passed" if gate.passed else "❌ failed", gate.detail) for gate in gates]
        blocks.append(_table(("Gate", "Result", "Why"), rows))
    if found := causes(report):
        rows_by_cause = [
            (c.title, f"{len(c.fallbacks):,}", wording.percent(c.flop_share), c.operators(), c.remedy)
            for c in found[:_ROWS]
        ]
        blocks.append(_table(("Left to ONNX Runtime", "Nodes", "Work", "Operators", "Remedy"), rows_by_cause))
    if steps := next_steps(report):
        blocks += ["**Next**", "\n".join(f"- {_text(step)}" for step in steps[:_ROWS])]
    return "\n\n".join(block for block in blocks if block) + "\n"


def _text(text: str) -> str:
    unlinked = _LINK_STARTS.sub("\\g<0>\u2060", wording.clip(wording.printable(text.strip()), 600))
    return re.sub(r"^(\d+)([.)])(?!\S)", r"\1\\\2", _SYNTAX.sub(r"\\\g<0>", unlinked))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
