"""Gates: conditions on a report. One that cannot be evaluated fails."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import JsonValue

from seamline.errors import GateError
from seamline.report import wording
from seamline.report.causes import causes
from seamline.report.diff import figures
from seamline.report.regression import bits, latencies, regressions, scope, why_outputs_are_unknown
from seamline.schema.diff import Figures
from seamline.schema.options import LEVELS, Gates, Level, Regression
from seamline.schema.report import Failure, GateResult, Report

_REGRESSIONS_SHOWN = 12
_GPUS = "a compile with a GPU for each target"

# Whether it passed, the actual value, and why.
Finding = tuple[bool, JsonValue, str]


@dataclass(frozen=True)
class _Evidence:
    report: Report
    figures: Figures
    baseline: Report | None
    limits: Regression


def with_gates(report: Report, gates: Gates, baseline: Report | None) -> Report:
    """The report with the gates' results. One that failed is its failure, unless it has another."""
    results, failure = evaluate(gates, report, baseline), report.failure
    if failure is None and (failed := [gate for gate in results if not gate.passed]):
        failure = Failure(
            code=GateError.code, detail=" ".join(f"{gate.gate}: {gate.detail}" for gate in failed)
        )
    return report.model_copy(update={"gates": results, "failure": failure})


def evaluate(gates: Gates, report: Report, baseline: Report | None) -> tuple[GateResult, ...]:
    evidence = _Evidence(report, figures(report), baseline, gates.regression)
    results = []
    for gate, limit in gates.model_dump(mode="json", exclude={"regression"}, exclude_defaults=True).items():
        passed, actual, detail = _CHECKS[gate](limit, evidence)
        results.append(GateResult(gate=gate, passed=passed, limit=limit, actual=actual, detail=detail))
    return tuple(results)


def _unknown(why: str) -> Finding:
    return False, None, f"It cannot be evaluated: {why}."


def _flop_share(least: float, evidence: _Evidence) -> Finding:
    share = evidence.figures.flop_share
    detail = f"{wording.percent(share)} of the work is accelerated; the least allowed is {least * 100:.10g}%."
    if share < least and (found := causes(evidence.report)):
        worst = max(found, key=lambda cause: cause.flop_share)
        detail += f" Most of the rest is {worst.operators(3)}, for the reason '{worst.reason}'."
    return share >= least, share, detail


def _precision_share(least: float, evidence: _Evidence) -> Finding:
    if evidence.figures.kind == "plan":
        return _unknown("a plan converts nothing")
    precision = evidence.report.precision
    # Where FP32 is asked for, the gate holds the formats that the upload brought.
    widest = min(bits(precision.asked), 16)
    share = math.fsum(part for name, part in precision.flop_shares.items() if bits(name) <= widest)
    formats = "a format below FP32" if precision.asked == "fp32" else f"{precision.asked.upper()} or narrower"
    detail = (
        f"{wording.percent(share)} of the work is in {formats}; the least allowed is {least * 100:.10g}%."
    )
    passed = share >= least or math.isclose(share, least)
    if not passed and precision.kept_fp32:
        reason, nodes = Counter(kept.reason for kept in precision.kept_fp32).most_common(1)[0]
        detail += f" The commonest reason for FP32, at {wording.count(nodes, 'node')}: {reason}"
    return passed, share, detail


def _engines(most: int, evidence: _Evidence) -> Finding:
    engines = evidence.figures.engines
    detail = f"The model takes {wording.count(engines, 'engine')}; the most allowed is {most:,}."
    if engines > most and (found := causes(evidence.report)):
        detail += f" It is cut at {found[0].operators(3)}, for the reason '{found[0].reason}'."
    return engines <= most, engines, detail


def _operator(name: str) -> str:
    return name.replace(":", ".").rpartition(".")[2].strip().lower()


def _fallback_ops(names: list[str], evidence: _Evidence) -> Finding:
    wanted = {_operator(name) for name in names}
    fallen = [fallback for fallback in evidence.report.fallbacks if _operator(fallback.op_type) in wanted]
    if fallen:
        first, counts = fallen[0], Counter(fallback.op_type for fallback in fallen)
        which = wording.listing([wording.count(number, f"{op} node") for op, number in counts.items()])
        detail = f"ONNX Runtime runs {which}. The first is '{first.node}' ({first.reason}): {first.detail}"
        return False, dict(counts), detail
    present = {_operator(name) for name in evidence.report.model.operators}
    absent = [name for name in names if _operator(name) not in present]
    note = f" The model has no {wording.listing(absent)}." if absent else ""
    return True, {}, f"No node of {wording.listing(names)} falls back.{note}"


def _error(most: float, evidence: _Evidence) -> Finding:
    verification = evidence.report.verification
    error = verification.max_abs_error
    if error is None:
        return _unknown(f"verification was {verification.outcome} and measured no finite error")
    detail = f"The largest absolute error is {error:.3g}; the most allowed is {most:g}."
    if evidence.figures.engines and not verification.engines_executed:
        detail += " It is that of the partitions' graphs: the engines were not executed."
    return error <= most, error, detail


def _bundle_size(most: int, evidence: _Evidence) -> Finding:
    size = evidence.figures.bundle_bytes
    if size is None:
        return _unknown("the job made no bundle")
    return size <= most, size, f"The largest bundle has {size:,} bytes; the most allowed is {most:,}."


def _verified(_: bool, evidence: _Evidence) -> Finding:
    verification = evidence.report.verification
    detail = f"Verification: {verification.outcome}. {verification.detail}".strip()
    return verification.outcome == "passed", verification.outcome, detail


def _level(least: Level, evidence: _Evidence) -> Finding:
    level = evidence.report.verification.level
    if level is None:
        return _unknown("nothing was verified")
    passed = LEVELS.index(level) >= LEVELS.index(least)
    detail = f"Verification reached the level '{level}'; the least allowed is '{least}'."
    unchecked = (
        f"The network of {part.id} was not checked: {why}"
        for part in evidence.report.partitions
        if part.verification and part.verification.level == level
        for why in part.verification.unchecked
    )
    if passed:
        return True, level, detail
    if not evidence.figures.engines:
        cause = "There is no engine."
    elif least == "engine":
        cause = f"That needs {_GPUS}."
    else:
        cause = next(unchecked, "The backend cannot read its networks back.")
    return False, level, f"{detail} {cause}"


def _executed(_: bool, evidence: _Evidence) -> Finding:
    if evidence.report.verification.engines_executed:
        return True, True, "The engines were executed and compared with the uploaded model."
    return False, False, f"Not every engine was executed. That needs {_GPUS}."


def _untimed(report: Report) -> str | None:
    """Why a limit on speed cannot be held to every target."""
    timed = {each.target or each.device.capability for each in report.all_measurements}
    targets = report.options.get("targets")
    if not timed:
        return f"no latency was measured. That needs {_GPUS}"
    if isinstance(targets, list) and (missing := [str(each) for each in targets if each not in timed]):
        return f"no latency was measured for {wording.listing(missing)}. That needs {_GPUS}"
    return None


def _latency(most: float, evidence: _Evidence) -> Finding:
    if why := _untimed(evidence.report):
        return _unknown(why)
    latency, device = max(
        (each.latency.p50_ms, each.device.name) for each in evidence.report.all_measurements
    )
    return latency <= most, latency, f"p50 is {latency:.4g} ms on {device}; the most allowed is {most:g} ms."


def _speedup(least: float, evidence: _Evidence) -> Finding:
    if why := _untimed(evidence.report):
        return _unknown(why)
    measured = min(evidence.report.all_measurements, key=lambda each: each.speedup)
    detail = (
        f"The speed-up over {measured.baseline_provider} is {measured.speedup:.3g} on {measured.device.name}"
    )
    return measured.speedup >= least, measured.speedup, f"{detail}; the least allowed is {least:g}."


def _no_regression(name: str, evidence: _Evidence) -> Finding:
    if evidence.baseline is None:
        return _unknown(f"there is no report of '{name}'")
    before, after = figures(evidence.baseline), evidence.figures
    if (before.kind, after.kind) == ("plan", "compile"):
        return _unknown(f"'{name}' is a plan, which built and verified nothing. Name a compile")
    if before.verification == "failed":
        return _unknown(f"'{name}' failed its verification and made no bundle. Name a job that made one")
    found = list(regressions(evidence.baseline, evidence.report, evidence.limits))
    if found:
        more = f"; and {len(found) - _REGRESSIONS_SHOWN:,} more" if len(found) > _REGRESSIONS_SHOWN else ""
        return False, [*found], f"Against '{name}': {'; '.join(found[:_REGRESSIONS_SHOWN])}{more}."
    then, now = latencies(evidence.baseline), latencies(evidence.report)
    if after.kind == "compile" and (lost := [device for device in then if device not in now]):
        instead = f"this job on {wording.listing([*now])}" if now else "this job was not"
        return _unknown(f"'{name}' was timed on {wording.listing(lost)}, and {instead}")
    if why := why_outputs_are_unknown(evidence.report, evidence.limits):
        return _unknown(why)
    return True, [], f"Nothing is worse than in '{name}'. {scope(evidence.report)}"


_CHECKS: dict[str, Callable[[Any, _Evidence], Finding]] = {
    "min_flop_share": _flop_share,
    "min_precision_share": _precision_share,
    "max_engines": _engines,
    "no_fallback_ops": _fallback_ops,
    "max_error": _error,
    "max_artifact_bytes": _bundle_size,
    "verification_passed": _verified,
    "min_verification_level": _level,
    "engines_executed": _executed,
    "max_latency_ms": _latency,
    "min_speedup": _speedup,
    "no_regression_against": _no_regression,
}
