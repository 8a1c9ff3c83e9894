"""The verify stage: each part on the reference's own tensors, then all of them chained."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from seamline.errors import ExecutionError
from seamline.graph.edges import name_of
from seamline.pipeline.compare import EXACT, TOLERANCES, Difference, difference, is_float, nudged
from seamline.pipeline.job import Job
from seamline.pipeline.parts import Part
from seamline.pipeline.reference import Reference
from seamline.pipeline.sessions import Session, Tensors
from seamline.schema.manifest import Outcome
from seamline.schema.options import Precision, Tolerance
from seamline.schema.report import Comparison, Verification

# An error within this factor of the model's own noise cannot be told from that noise.
_NOISE_FACTOR = 10
# A few elements always sit on a threshold; a model is ill-conditioned when many move.
_ILL_CONDITIONED_SHARE = 0.01
_SEVERITY: tuple[Outcome, ...] = ("passed", "inconclusive", "failed")


class Judge:
    """The tolerance of each tensor of a job."""

    def __init__(self, job: Job) -> None:
        self._options = job.options
        types = {value.dtype for value in (*job.source.graph.inputs, *job.source.graph.initializers.values())}
        asked = job.options.precision
        self._precision: Precision = (
            "bf16"
            if asked == "bf16" or ir.DataType.BFLOAT16 in types
            else "fp16"
            if asked == "fp16" or ir.DataType.FLOAT16 in types
            else "fp32"
        )
        self._outputs = {value.name for value in job.source.graph.outputs}

    def tolerance(self, name: str, expected: Any) -> Tolerance:
        if name in self._options.tolerances:
            return self._options.tolerances[name]
        if not is_float(expected):
            return EXACT
        half = self._precision == "fp32" and getattr(expected, "itemsize", 4) < 4
        default = TOLERANCES[
            ("fp16" if expected.dtype == np.float16 else "bf16") if half else self._precision
        ]
        given = self._options.tolerance
        if given is None or name in self._outputs:
            return given or default
        # An inner tensor has its own scale, so a tolerance meant for outputs can only loosen it.
        return Tolerance(atol=max(given.atol, default.atol), rtol=max(given.rtol, default.rtol))

    def difference(self, name: str, actual: Any, expected: Any) -> Difference:
        return difference(actual, expected, self.tolerance(name, expected))


@dataclass(frozen=True)
class _Finding:
    comparison: Comparison
    excess: float

    @property
    def rank(self) -> tuple[int, float]:
        return _SEVERITY.index(self.comparison.outcome), self.excess


def verify(job: Job, parts: Sequence[Part], reference: Reference) -> Verification:
    job.journal.enter("verify", f"Verifying on {len(reference.runs)} inputs")
    if reference.impossible:
        return Verification(outcome="impossible", detail=f"Nothing was checked. {reference.impossible}")
    cases = (*(run.case for run in reference.runs), *reference.skipped)
    check = _Check(job, reference, [name_of(value) for part in parts for value in part.group.outputs])
    by_part: list[Comparison] = []
    for part in parts:
        try:
            by_part += check.part(part)
        except ExecutionError as error:
            detail = f"ONNX Runtime runs the uploaded model, but not the partition {part.id}: {error.detail}"
            return Verification(outcome="failed", detail=detail, first_divergence=part.id, cases=cases)
    outputs = check.end_to_end(parts_agree=all(each.outcome != "failed" for each in by_part))
    outcome = max((each.outcome for each in (*by_part, *outputs)), key=_SEVERITY.index, default="passed")
    errors = [each.max_abs_error for each in outputs]
    return Verification(
        outcome=outcome,
        detail=_explain(
            outcome, [*by_part, *outputs], len(reference.runs), any(p.needs_engine for p in parts)
        ),
        max_abs_error=None if None in errors else check.largest_error,
        first_divergence=next((each.partition for each in by_part if each.outcome == "failed"), None),
        cases=cases,
        outputs=tuple(outputs),
        partitions=tuple(by_part),
    )


class _Check:
    def __init__(self, job: Job, reference: Reference, boundary: Sequence[str]) -> None:
        self._job = job
        self._reference = reference
        self._judge = Judge(job)
        self._truths = reference.tensors(boundary)
        self._chains: list[dict[str, Any]] = [dict(run.feeds) for run in reference.runs]
        self._broken: dict[int, str] = {}
        self.largest_error = 0.0

    def part(self, part: Part) -> list[Comparison]:
        """Also carries the chain on through this part."""
        sessions = self._job.sessions
        reduced = part.is_reduced
        model = part.lowered.emulated if part.lowered else part.exact
        stock = sessions.open(model, optimised=not reduced)
        plain = functools.cache(lambda: sessions.open(part.exact))
        findings: dict[str, list[_Finding]] = {}
        for number, (run, truth) in enumerate(zip(self._reference.runs, self._truths, strict=True)):
            outputs = stock.run(truth)
            self._carry(number, stock, part, outputs)
            literal = functools.cache(lambda truth=truth: plain().run(truth))  # type: ignore[misc]
            for name in [name for name in outputs if name in truth]:
                found = self._judge.difference(name, outputs[name], truth[name])
                noise = None
                if found.excess > 1 and not reduced:
                    # The optimiser rounds differently; what counts is the graph itself.
                    found = self._judge.difference(name, literal()[name], truth[name])
                if found.excess > 1:
                    others = [*([] if reduced else [outputs]), *_nudged_run(plain(), part, truth)]
                    noise = self._noise(name, others, literal()[name])
                findings.setdefault(name, []).append(
                    self._finding(name, run.case.name, part.id, truth[name], found, noise)
                )
            # A tensor that a rewrite brought in has no counterpart, and is judged by what follows from it.
            truth.update({name: value for name, value in outputs.items() if name not in truth})
        return [max(each, key=lambda finding: finding.rank).comparison for each in findings.values()]

    def end_to_end(self, *, parts_agree: bool) -> list[Comparison]:
        runs = self._reference.runs
        variants = functools.cache(lambda: [list(self._reference.variants(run)) for run in runs])
        usual = next((run for run in runs if run.is_usual), runs[0])
        probe = self._reference.nudged(usual)
        comparisons = []
        for name in runs[0].outputs:
            findings = []
            for number, (run, chain) in enumerate(zip(runs, self._chains, strict=True)):
                expected, noise = run.outputs[name], None
                found = self._judge.difference(name, chain.get(name), expected)
                if number in self._broken:
                    found = Difference(math.inf, math.inf, math.inf, 1.0, self._broken[number])
                self.largest_error = max(self.largest_error, found.absolute)
                if found.excess > 1:
                    noises = (
                        self._noise(name, own, r.outputs[name])
                        for r, own in zip(runs, variants(), strict=True)
                    )
                    noise = max(noises, key=lambda each: each.excess)
                elif run is usual and probe is not None:
                    noise = self._noise(name, [probe], expected)
                findings.append(self._finding(name, run.case.name, None, expected, found, noise, parts_agree))
            comparisons.append(max(findings, key=lambda finding: finding.rank).comparison)
        return comparisons

    def _carry(self, number: int, session: Session, part: Part, on_truth: Tensors) -> None:
        chain, truth = self._chains[number], self._truths[number]
        if number in self._broken:
            return
        if all(_identical(chain.get(each.name), truth.get(each.name)) for each in part.inputs):
            chain.update(on_truth)
            return
        try:
            chain.update(session.run(chain))
        except ExecutionError as error:
            self._broken[number] = f"The chain stops at {part.id}: {error.detail[:300]}"

    def _noise(self, name: str, others: Iterable[Tensors], expected: Any) -> Difference:
        found = (self._judge.difference(name, other[name], expected) for other in others)
        return max(found, key=lambda each: each.excess, default=Difference())

    def _finding(
        self,
        name: str,
        case: str,
        partition: str | None,
        expected: Any,
        found: Difference,
        noise: Difference | None,
        parts_agree: bool = False,
    ) -> _Finding:
        outcome: Outcome = "passed" if found.excess <= 1 else "failed"
        if noise is not None and outcome == "failed":
            explained = found.excess <= _NOISE_FACTOR * noise.excess or (parts_agree and noise.excess > 1)
            outcome = "inconclusive" if explained else "failed"
        elif (
            noise is not None
            and _NOISE_FACTOR < noise.excess < math.inf
            and noise.share > _ILL_CONDITIONED_SHARE
        ):
            outcome = "inconclusive"
        comparison = Comparison(
            tensor=name,
            case=case,
            partition=partition,
            outcome=outcome,
            max_abs_error=_finite(found.absolute),
            max_rel_error=_finite(found.relative),
            tolerance=self._judge.tolerance(name, expected),
            noise=None if noise is None else _finite(noise.absolute),
            detail=found.detail,
        )
        return _Finding(comparison, found.excess)


def _nudged_run(session: Session, part: Part, truth: Tensors) -> list[Tensors]:
    feeds = nudged({each.name: truth.get(each.name) for each in part.inputs})
    try:
        return [] if feeds is None else [session.run(feeds)]
    except ExecutionError:
        return []


def _identical(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.array_equal(a, b))


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _explain(outcome: Outcome, comparisons: Sequence[Comparison], count: int, has_engines: bool) -> str:
    first = next((each for each in comparisons if each.outcome == outcome), None)
    if outcome == "passed" or first is None:
        text = f"Chained in ONNX Runtime, the partitions match the uploaded model on {count} input{'s' * (count > 1)}."
    else:
        place = (
            f"'{first.tensor}'"
            + (f" of {first.partition}" if first.partition else "")
            + f" on the input '{first.case}'"
        )
        error = first.detail or f"It is off by up to {first.max_abs_error:.3g}."
        if outcome == "failed":
            text = f"{place} does not match the uploaded model. {error}"
        else:
            noise = f" by up to {first.noise:.3g}" if first.noise else ""
            agree = all(each.outcome == "passed" for each in comparisons if each.partition)
            text = (
                f"The model is ill-conditioned: rounding alone moves {place}{noise}, so no tolerance can judge it."
                + " On the reference's own tensors, every partition matches." * agree
            )
    return text + " The engines were built but not executed: that needs a GPU." * has_engines
