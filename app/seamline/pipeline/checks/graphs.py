"""The verify stage: each part on the reference's own tensors, then all of them chained."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from seamline.errors import ExecutionError, JobCancelledError
from seamline.graph.edges import name_of
from seamline.pipeline.comparison.comparator import SEVERITY, Finding, Judge
from seamline.pipeline.comparison.difference import Difference, nudged
from seamline.pipeline.cpu.parallelism import Lanes, cost_of
from seamline.pipeline.cpu.sessions import Session, Tensors
from seamline.pipeline.job import Job
from seamline.pipeline.planning.partitions import Part, chained_arithmetic
from seamline.pipeline.reference.runs import Reference
from seamline.report.wording import count
from seamline.schema.manifest import Outcome
from seamline.schema.report import Comparison, Verification

NOT_EXECUTED = " The engines were built but not executed: that needs a GPU."


def verify(
    job: Job, parts: Sequence[Part], reference: Reference, abandon: threading.Event | None = None
) -> Verification:
    """Raises `JobCancelledError` between two runs once `abandon` is set."""
    abandon = abandon or threading.Event()
    lanes = job.lanes(parts[0].study.analysis, parts[0].study.bounds) if parts else Lanes()
    head = _head_start(parts[0], reference, lanes, abandon) if lanes.count > 1 else None
    ending = NOT_EXECUTED if any(part.needs_engine for part in parts) else ""
    if reference.impossible:
        return Verification(
            outcome="impossible", detail=f"Nothing was checked. {reference.impossible}{ending}"
        )
    cases = (*(run.case for run in reference.runs), *reference.skipped)
    check = _Check(job, reference, parts, lanes)
    by_part: list[Comparison] = []
    for part in parts:
        try:
            by_part += check.part(part, abandon, head)
            head = None
        except ExecutionError as error:
            detail = f"ONNX Runtime runs the uploaded model, but not the partition {part.id}: {error.detail}"
            return Verification(outcome="failed", detail=detail, first_divergence=part.id, cases=cases)
    outputs = check.end_to_end(parts_agree=all(each.outcome != "failed" for each in by_part))
    outcome: Outcome = max(
        (each.outcome for each in (*by_part, *outputs)), key=SEVERITY.index, default="passed"
    )
    detail = _explain(outcome, [*by_part, *outputs], len(reference.runs))
    if outcome == "passed" and any(gap.is_decisive for gap in reference.gaps):
        outcome = "inconclusive"
        detail = "Nothing differs from the uploaded model, but too little could be compared."
    return Verification(
        outcome=outcome,
        detail=detail + ending,
        limitations=tuple(gap.text for gap in reference.gaps),
        max_abs_error=check.largest_error if math.isfinite(check.largest_error) else None,
        first_divergence=next((each.partition for each in by_part if each.outcome == "failed"), None),
        cases=cases,
        outputs=tuple(outputs),
        partitions=tuple(by_part),
    )


@dataclass(frozen=True)
class _HeadStart:
    session: Session
    results: Mapping[int, Tensors]
    """By the `id` of the feeds."""


def _head_start(
    first: Part, reference: Reference, lanes: Lanes, abandon: threading.Event
) -> _HeadStart | None:
    """The first part needs only the model's inputs, so it can run while the reference does."""
    if reference.has_run:
        return None
    likely, results = reference.likely_feeds, {}
    with ThreadPoolExecutor(1) as beside:
        # Nearly every verification ends by asking for this, which runs the reference first.
        beside.submit(lambda: reference.nudged(reference.usual))
        try:
            session = _open_stock(first, lanes)
        except ExecutionError:
            return None
        for feeds in sorted(likely, key=cost_of, reverse=True):
            with contextlib.suppress(ExecutionError):
                if not abandon.is_set():
                    results[id(feeds)] = session.run(feeds)
    return _HeadStart(session, results)


def _open_stock(part: Part, lanes: Lanes) -> Session:
    # The optimiser could undo the rounding that emulates half precision.
    model = part.lowered.emulated if part.lowered and part.is_reduced else part.bundled
    return part.study.job.sessions.open(model, optimised=not part.is_reduced, lanes=lanes)


class _Check:
    def __init__(self, job: Job, reference: Reference, parts: Sequence[Part], lanes: Lanes) -> None:
        self._job = job
        self._lanes = lanes
        self._costs = [cost_of(run.feeds) for run in reference.runs]
        self._reference = reference
        self._runs = reference.runs
        self._judge = Judge(job, chained_arithmetic(parts))
        self._truths = reference.tensors([name_of(value) for part in parts for value in part.group.outputs])
        self._chains: list[dict[str, Any]] = [dict(run.feeds) for run in reference.runs]
        self._broken: dict[int, str] = {}
        self.largest_error = 0.0

    def part(self, part: Part, abandon: threading.Event, head: _HeadStart | None) -> list[Comparison]:
        """Also carries the chain on through this part."""
        truths, done = self._truths, head.results if head else {}
        judge = Judge(self._job, part.arithmetic({}))
        stock = head.session if head else _open_stock(part, self._lanes)
        plain = functools.cache(lambda: self._job.sessions.open(part.exact, lanes=self._lanes))
        literal = functools.cache(lambda number: plain().run(truths[number]))
        shaken = functools.cache(lambda number: _nudged_run(plain(), part, truths[number]))
        optimised = functools.cache(lambda n: done.get(id(self._runs[n].feeds)) or stock.run(truths[n]))

        # While a chain has not strayed from the reference, one run serves both checks.
        numbers = range(len(truths))
        strayed = [n for n in numbers if self._has_strayed(n, part)]
        own = [literal if n in strayed and not part.is_reduced else optimised for n in numbers]
        if literal in own:
            plain()

        def unless_abandoned(work: Callable[[int], Any], number: int) -> Any:
            if abandon.is_set():
                raise JobCancelledError("The verification was abandoned.")
            return work(number)

        carry = functools.partial(self._carry, stock, part)
        work: list[tuple[Callable[[int], Any], int]] = [
            *zip(own, numbers, strict=True),
            *((carry, n) for n in strayed),
        ]
        tasks = [functools.partial(unless_abandoned, *each) for each in work]
        results = self._lanes.run(tasks, [self._costs[n] for _, n in work])[: len(numbers)]
        for number in set(numbers).difference(strayed):
            self._chains[number].update(results[number])

        def findings(name: str) -> Iterator[Finding]:
            for number, (run, truth) in enumerate(zip(self._runs, truths, strict=True)):
                finding = judge.finding(name, run.case.name, results[number][name], truth[name])
                if finding.found.excess > 1 and not part.is_reduced:
                    # The optimiser rounds in its own way; what counts is the graph itself.
                    finding = judge.finding(name, run.case.name, literal(number)[name], truth[name])
                yield finding

        def noises(name: str, numbers: Sequence[int]) -> Iterator[Difference]:
            for number in numbers:
                for variant in (shaken,) if part.is_reduced else (optimised, shaken):
                    if (other := variant(number)) is not None:
                        yield judge.difference(name, other[name], literal(number)[name])

        comparisons = []
        for name in [name for name in results[0] if name in truths[0]]:
            found = list(findings(name))
            missed = self._order(found) if any(each.found.excess > 1 for each in found) else []
            comparisons.append(judge.conclude(found, noises(name, missed), partition=part.id))
        # A tensor that a rewrite brought in has no counterpart, and is judged by what follows from it.
        for truth, outputs in zip(truths, results, strict=True):
            truth.update({name: value for name, value in outputs.items() if name not in truth})
        return comparisons

    def end_to_end(self, *, parts_agree: bool) -> list[Comparison]:
        comparisons = []
        for name in self._runs[0].outputs:
            found = [self._chained(number, name) for number in range(len(self._runs))]
            self.largest_error = max(self.largest_error, *(each.found.absolute for each in found))
            comparisons.append(
                self._judge.conclude(found, self._noises(name, found), parts_agree=parts_agree)
            )
        return comparisons

    def _chained(self, number: int, name: str) -> Finding:
        run = self._runs[number]
        finding = self._judge.finding(name, run.case.name, self._chains[number].get(name), run.outputs[name])
        if number not in self._broken:
            return finding
        found = Difference(math.inf, math.inf, math.inf, 1.0, self._broken[number])
        return Finding(name, finding.case, found, finding.tolerance)

    def _noises(self, name: str, found: Sequence[Finding]) -> Iterator[Difference]:
        reference, runs = self._reference, self._runs
        if all(each.found.excess <= 1 for each in found):
            # Agreement may be luck, so one run still asks how much rounding matters.
            variants = iter([(reference.usual, reference.nudged(reference.usual))])
        else:
            variants = ((runs[n], other) for n in self._order(found) for other in reference.variants(runs[n]))
        for run, other in variants:
            if other is not None:
                yield self._judge.difference(name, other[name], run.outputs[name])

    def _order(self, findings: Sequence[Finding]) -> list[int]:
        """In which to look for noise. Any case's noise may explain a miss, so cheap misses go first."""
        return sorted(range(len(findings)), key=lambda n: (findings[n].found.excess <= 1, self._costs[n]))

    def _has_strayed(self, number: int, part: Part) -> bool:
        chain, truth = self._chains[number], self._truths[number]
        return not all(_identical(chain.get(each.name), truth.get(each.name)) for each in part.inputs)

    def _carry(self, session: Session, part: Part, number: int) -> None:
        chain = self._chains[number]
        if number in self._broken:
            return
        try:
            chain.update(session.run(chain))
        except ExecutionError as error:
            self._broken[number] = f"The chain stops at {part.id}: {error.detail[:300]}"


def _nudged_run(session: Session, part: Part, truth: Tensors) -> Tensors | None:
    if (feeds := nudged({each.name: truth.get(each.name) for each in part.inputs})) is not None:
        with contextlib.suppress(ExecutionError):
            return session.run(feeds)
    return None


def _identical(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.array_equal(a, b))


def _explain(outcome: Outcome, comparisons: Sequence[Comparison], runs: int) -> str:
    first = next((each for each in comparisons if each.outcome == outcome), None)
    if outcome == "passed" or first is None:
        inputs = count(runs, "input")
        return f"Chained in ONNX Runtime, the partitions match the uploaded model on {inputs}."
    owner = f" of {first.partition}" if first.partition else ""
    place = f"'{first.tensor}'{owner} on the input '{first.case}'"
    if outcome == "failed":
        error = first.detail or f"It is off by up to {first.max_abs_error:.3g}."
        return f"{place} does not match the uploaded model. {error}"
    noise = f" by up to {first.noise:.3g}" if first.noise else ""
    text = f"The model is ill-conditioned: rounding alone moves {place}{noise}, so it cannot be judged."
    if all(each.outcome == "passed" for each in comparisons if each.partition):
        text += " On the reference's own tensors, every partition matches."
    return text
