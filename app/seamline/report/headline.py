"""The few facts with which every rendering of a report begins."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from seamline.report import wording
from seamline.report.diff import figures
from seamline.schema.manifest import REMAINDER
from seamline.schema.report import Report

Tone = Literal["good", "warn", "bad", "plain"]
OUTCOME_TONES: dict[str, Tone] = {"passed": "good", "failed": "bad", "inconclusive": "warn"}

CANDIDATE_TONES: dict[str, Tone] = {
    "chosen": "good",
    "failed": "bad",
    "gate failed": "bad",
    "inconclusive": "warn",
}


@dataclass(frozen=True)
class Fact:
    label: str
    value: str
    note: str = ""
    tone: Tone = "plain"


def status(report: Report) -> tuple[str, Tone]:
    if report.failure:
        return {"gate_failed": "Gate failed", "verification_failed": "Verification failed"}.get(
            report.failure.code, "Failed"
        ), "bad"
    tone: Tone = "good" if report.summary.engines and report.summary.worth_compiling else "warn"
    if report.provisional:
        return "Provisional plan", tone
    if report.verification.outcome != "passed":
        tone = "warn"
    return ("Compiled" if report.summary.engines else "Nothing compiled"), tone


def verification_sentence(report: Report) -> str:
    """What the verdict rests on. The verification's `limitations` follow it in every rendering."""
    verification = report.verification
    outcome = "not run" if report.provisional else verification.outcome
    return f"Verification: {outcome}. {verification.detail}".strip()


def next_steps(report: Report) -> list[str]:
    """The pipeline's advice, and what follows from the state in which the job ended."""
    steps = list(report.summary.advice)
    if report.verification.outcome == "failed":
        return [
            *steps,
            "Find the failed tensor under Verification. If its error is harmless to you, set "
            + ("accuracy." if any(each.outcome for each in report.verification.accuracy) else "tolerance."),
        ]
    if failed := [gate.gate for gate in report.gates if not gate.passed]:
        return [*steps, f"Remove the cause, or change the limit of {wording.listing(failed)}."]
    if not report.summary.engines or not report.summary.worth_compiling:
        return steps
    if report.provisional:
        return [*steps, "Compile it to be sure: what parses may still fail to build."]
    engines = (part for part in report.partitions if part.executor != REMAINDER)
    sources = (p.source for part in engines for tensor in part.inputs for p in tensor.all_profiles)
    if "observed" in sources:
        steps.append("Check the observed bounds among the report's profiles: a valid input may exceed them.")
    if report.verification.outcome != "passed":
        steps.append("Check its outputs on your own data: verification could not confirm them.")
    if report.verification.engines_executed:
        return [*steps, "Deploy bundle.zip."]
    return [*steps, "Try the engines on a GPU before you deploy them: seamline bench bundle.zip"]


def facts(report: Report) -> list[Fact]:
    summary, precision, bundle_bytes = report.summary, report.precision, figures(report).bundle_bytes
    found = [
        Fact("Work accelerated", wording.percent(summary.flop_share), f"of {wording.flops(summary.flops)}"),
        Fact(
            "Engines expected" if report.provisional else "Engines",
            f"{summary.engines:,}",
            f"in {wording.count(len(report.partitions), 'partition')}",
        ),
        Fact("Fallbacks", f"{len(report.fallbacks):,}", f"of {wording.count(summary.nodes, 'node')}"),
        _verification(report),
        Fact("Precision", precision.achieved, _precision_note(report)),
    ]
    found += _accuracy(report)
    if bundle_bytes is not None:
        found.append(Fact("Bundle", wording.size(bundle_bytes)))
    for measured in report.all_measurements:
        label = f"Latency on {measured.target}" if measured.target else "Latency"
        note = f"{measured.speedup:.2f} times ONNX Runtime's speed"
        found.append(Fact(label, f"{measured.latency.p50_ms:.4g} ms", note))
    return found


def _precision_note(report: Report) -> str:
    precision = report.precision
    if precision.achieved == precision.asked == "fp32" and any(
        r.rule == "dequantize" for r in report.rewrites
    ):
        return "dequantised"
    if precision.achieved == "fp32" or not precision.flop_shares:
        return "as asked" if precision.achieved == precision.asked else f"{precision.asked} was asked"
    return f"{wording.format_shares(precision.flop_shares)} of the work"


def _accuracy(report: Report) -> list[Fact]:
    """Of the worst output that accuracy judges."""
    judged = [each for each in report.verification.accuracy if each.outcome]
    if not judged:
        return []
    worst = min(judged, key=lambda each: (each.outcome == "passed", each.cosine or each.top1_agreement or 0))
    tone = OUTCOME_TONES[worst.outcome or "passed"]
    if worst.cosine is not None:
        return [Fact("Cosine", f"{worst.cosine:.4f}", f"SNR {worst.snr_db:.1f} dB", tone)]
    return [Fact("Top-1 agreement", wording.percent(worst.top1_agreement or 0), tone=tone)]


def _verification(report: Report) -> Fact:
    verification = report.verification
    if report.provisional:
        return Fact("Verification", "not run", "a plan runs nothing")
    note = "engines executed" if verification.engines_executed else "engines built, not executed"
    if verification.level:
        note = f"{verification.level} level; {note}"
    tone = OUTCOME_TONES.get(verification.outcome, "warn")
    return Fact("Verification", verification.outcome, note if report.summary.engines else "", tone)
