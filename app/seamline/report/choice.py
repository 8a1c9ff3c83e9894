"""Choosing among a job's candidates. It reads only their reports, so they may have been made anywhere."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from pydantic import JsonValue

from seamline.report import wording
from seamline.report.diff import figures
from seamline.schema.accuracy import OutputAccuracy
from seamline.schema.base import Frozen
from seamline.schema.report import CandidateResult, Choice, Failure, Report

_SIZE_SLACK = _BITS_SLACK = 1.05
_SHARE_SLACK = 0.01
# Weights that are quantised alone are multiplied in floats, which are FP16 where that is safe.
_BITS_BESIDE_WEIGHTS = 16

_Order = Callable[[CandidateResult], float]


class MadeCandidate(Frozen):
    result: CandidateResult
    timings: dict[str, float]
    """By stage, with the shared work that it was the first in its process to need."""


def with_choice(report: Report, made: Sequence[MadeCandidate], choice: Choice) -> Report:
    """The chosen candidate's report as the job's."""
    stages = dict.fromkeys(stage for each in made for stage in each.timings)
    timings = {stage: round(sum(each.timings.get(stage, 0) for each in made), 3) for stage in stages}
    results = tuple(each.result for each in made)
    return report.model_copy(update={"candidates": results, "choice": choice, "timings": timings})


def name_of(options: Mapping[str, JsonValue]) -> str:
    """Like 'int8, calibration_method=max'."""
    others = (f"{key}={_written(value)}" for key, value in options.items() if key != "precision")
    return ", ".join(map(str, (options["precision"], *others)))


def _written(value: JsonValue) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}={_written(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return "+".join(map(_written, value)) or "none"
    return value if isinstance(value, str) else str(value).lower()


def result_of(options: Mapping[str, JsonValue], made: Report | Failure, seconds: float) -> CandidateResult:
    result = CandidateResult(name=name_of(options), options=dict(options), seconds=round(seconds, 2))
    if isinstance(made, Failure):
        return result.model_copy(update={"failure": made})
    found, accuracy = figures(made), made.verification.accuracy
    update = {
        "failure": made.failure,
        "verification": found.verification,
        "flop_share": found.flop_share,
        "flop_shares": made.precision.flop_shares,
        "engines": found.engines,
        "engine_bytes": sum(each.engine_bytes or 0 for each in made.partitions) or None,
        "latency_ms": found.latency_ms,
        "error": max(errors)
        if (errors := [e for each in accuracy if (e := _error(each)) is not None])
        else None,
        "cosine": min((each.cosine for each in accuracy if each.cosine is not None), default=None),
        "repairs": made.repairs,
    }
    return result.model_copy(update=update)


def _error(accuracy: OutputAccuracy) -> float | None:
    if accuracy.unlike:
        return 1.0
    if accuracy.snr_db is not None:
        return float(10 ** (-accuracy.snr_db / 20))
    return None if accuracy.top1_agreement is None else 1 - accuracy.top1_agreement


def choose(results: Sequence[CandidateResult]) -> Choice:
    """Where none serves, the one that came closest, for its report. docs/candidates.md states the order."""
    standing = min(map(_standing, results))
    left = [each for each in results if _standing(each) == standing]
    timed = [each for each in left if each.latency_ms is not None]
    if any(each.engines and each.latency_ms is None for each in left):
        # The fastest may be one that was not timed.
        timed = []
    if left[0].failure is not None:
        best, detail = left[0], f"No candidate serves. The rest of this report is that of {left[0].name}."
    elif timed:
        best = min(timed, key=lambda each: each.latency_ms or 0)
        detail = f"{best.name} is the fastest of those that serve: {best.latency_ms:.4g} ms, as measured."
    else:
        best, why = _by_order(left)
        detail = f"{best.name} was chosen, since {why}. Latency was not measured."
    chosen = next(number for number, each in enumerate(results) if each is best)
    return Choice(candidate=chosen, measured=bool(timed) and best.failure is None, detail=detail)


def _standing(result: CandidateResult) -> int:
    """Passed; not judged; stopped by a gate; wrong; not finished."""
    if result.failure is None:
        return 0 if result.verification == "passed" else 1
    return 4 if result.verification is None else 3 if result.verification == "failed" else 2


def _by_order(left: Sequence[CandidateResult]) -> tuple[CandidateResult, str]:
    """Each criterion keeps those that are about as good as the best, and leaves the rest to the next."""
    why = "no other passed its verification and the gates"
    for reason, order, slack in _criteria():
        if len(left) > 1:
            limit = slack(min(map(order, left)))
            left, why = [each for each in left if order(each) <= limit], reason
    return left[0], why


def _criteria() -> Iterator[tuple[str, _Order, Callable[[float], float]]]:
    yield "it has the most work in engines", lambda each: -each.flop_share, lambda best: best + _SHARE_SLACK
    yield "it computes with the fewest bits", _bits, lambda best: best * _BITS_SLACK
    yield "it has the fewest engines", lambda each: each.engines, float
    yield "its engines are the smallest", lambda each: each.engine_bytes or 0, lambda best: best * _SIZE_SLACK
    yield (
        "no other as good has less error",
        lambda each: math.inf if each.error is None else each.error,
        float,
    )


def _bits(result: CandidateResult) -> float:
    """Averaged over the work."""
    return sum(
        share * (_BITS_BESIDE_WEIGHTS if name.endswith("_weights") else int(re.sub(r"\D", "", name)))
        for name, share in result.flop_shares.items()
    )


def outcome(report: Report, number: int) -> str:
    """Of one candidate, in a word or two."""
    result = report.candidates[number]
    if result.failure is not None:
        return {"gate_failed": "gate failed"}.get(result.failure.code, "failed")
    return "chosen" if report.choice and report.choice.candidate == number else result.verification or ""


HEADERS = ("Candidate", "Outcome", "Work by format", "Engines", "Error", "Cosine", "Latency")


def rows(report: Report) -> list[tuple[str, ...]]:
    """The table that every rendering shows."""
    return [
        (
            each.name,
            outcome(report, number),
            wording.format_shares({k: round(v, 3) for k, v in each.flop_shares.items() if v >= 0.005}) or "-",
            f"{each.engines}, {wording.size(each.engine_bytes)}" if each.engine_bytes else "-",
            "-" if each.error is None else f"{each.error:.2g}" if each.error > 1e-10 else "0",
            "-" if each.cosine is None else f"{each.cosine:.4f}",
            "not measured" if each.latency_ms is None else f"{each.latency_ms:.4g} ms",
        )
        for number, each in enumerate(report.candidates)
    ]
