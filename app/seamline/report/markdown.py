"""`summary.md`: a report short enough for a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from seamline.report import choice, wording
from seamline.report.causes import causes
from seamline.report.headline import facts, next_steps, status, verification_sentence
from seamline.schema.report import Failure, Report

_ROWS = 12
_LONGEST_CELL = 600
_LONGEST_REASON = 4000
_MARKS = {"good": "✅", "warn": "⚠️", "bad": "❌"}
_SYNTAX = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])|^[-+=#]")
# Forges link mentions, issue numbers, emoji and addresses whatever is escaped; a word joiner stops that.
_LINK_STARTS = re.compile(r"[@#!]|:(?=[\w/])|\bwww(?=\.)", re.IGNORECASE)


def render_markdown(report: Report) -> str:
    blocks = [_heading(*status(report), report.model_name)]
    if report.failure and report.failure.code not in ("gate_failed", "verification_failed"):
        blocks.append(_text(report.failure.detail))
    blocks.append(_text(report.summary.verdict))
    blocks.append(_origin(report.job_id, report.labels))
    shown = facts(report)
    values = [f"{fact.value} ({fact.note})" if fact.note else fact.value for fact in shown]
    blocks.append(_table([fact.label for fact in shown], [values]))
    blocks.append(_text(verification_sentence(report), _LONGEST_REASON))
    limitations = report.verification.limitations
    blocks.append("\n".join(f"- {_MARKS['warn']} {_text(each, _LONGEST_REASON)}" for each in limitations))
    if report.choice:
        blocks += [_text(report.choice.detail), _table(choice.HEADERS, choice.rows(report))]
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


def render_markdown_failure(
    model_name: str, failure: Failure, job_id: str | None = None, labels: Mapping[str, str] | None = None
) -> str:
    """For a job that has no report."""
    reason = _text(f"{failure.code}: {failure.detail}", _LONGEST_REASON)
    blocks = _heading("Failed", "bad", model_name), reason, _origin(job_id, labels or {})
    return "\n\n".join(block for block in blocks if block) + "\n"


def _origin(job_id: str | None, labels: Mapping[str, str]) -> str:
    """As code, which a forge neither links nor changes, so that it can be copied."""
    job = [f"Job {_code(job_id)}"] if job_id else []
    pairs = ", ".join(_code(f"{name}={value}") for name, value in labels.items())
    return " · ".join([*job, *([f"Labels {pairs}"] if pairs else [])])


def _code(text: str) -> str:
    text = wording.printable(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _heading(label: str, tone: str, model_name: str) -> str:
    return f"### {_MARKS[tone]} {label}" + (f": {_text(model_name)}" if model_name else "")


def _text(text: str, longest: int = _LONGEST_CELL) -> str:
    unlinked = _LINK_STARTS.sub("\\g<0>\u2060", wording.clip(wording.printable(text.strip()), longest))
    return re.sub(r"^(\d+)([.)])(?!\S)", r"\1\\\2", _SYNTAX.sub(r"\\\g<0>", unlinked))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
