"""One verification: each partition alone on the reference's tensors, then all of them in a chain."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seamline.comparison.comparator import SEVERITY, Comparator, TensorDifference
from seamline.comparison.difference import Difference, nudged
from seamline.errors import ExecutionError, JobCancelledError
from seamline.graph.edges import name_of
from seamline.pipeline.checks.accuracy import with_accuracy
from seamline.pipeline.checks.levels import NetworkError
from seamline.pipeline.cpu.parallelism import cost_of
from seamline.pipeline.cpu.sessions import CpuSession, Tensors
from seamline.pipeline.job import Job
from seamline.pipeline.planning.partitions import PlannedPartition
from seamline.pipeline.precision.arithmetic import arithmetic_of, chained_arithmetic
from seamline.pipeline.precision.stand_ins import stand_ins
from seamline.pipeline.reference.runs import Reference
from seamline.report.wording import count
from seamline.schema.manifest import Outcome
from seamline.schema.report import Comparison, Verification


def verify_partitions(
    job: Job,
    reference: Reference,
    abandon: threading.Event,
    partitions: Sequence[PlannedPartition],
    *,
    emulates: bool = False,
    networks: Mapping[str, Path] | None = None,
) -> Verification:
    """`networks` run in place of their partitions' graphs, and raise `NetworkError` if they cannot.

    Raises `JobCancelledError` between two runs once `abandon` is set.
    """
    if reference.impossible:
        return Verification(outcome="impossible", detail=f"Nothing was checked. {reference.impossible}")
    cases = (*(run.case for run in reference.runs), *reference.skipped)
    check = _Check(job, reference, partitions)
    by_part: list[Comparison] = []
    for partition in partitions:
        network = (networks or {}).get(partition.id)
        try:
            by_part += check.partition(partition, abandon, emulates, network)
        except ExecutionError as error:
            if network:
                raise NetworkError(partition.id, error) from None
            detail = (
                f"ONNX Runtime runs the uploaded model, but not the partition {partition.id}: {error.detail}"
            )
            return Verification(outcome="failed", detail=detail, first_divergence=partition.id, cases=cases)
    outputs = check.end_to_end(partitions_agree=all(each.outcome != "failed" for each in by_part))
    outcome: Outcome = max(
        (each.outcome for each in (*by_part, *outputs)), key=SEVERITY.index, default="passed"
    )
    detail = _explain(outcome, [*by_part, *outputs], len(reference.runs))
    if outcome == "passed" and any(gap.is_decisive for gap in reference.gaps):
        outcome = "inconclusive"
        detail = "Nothing differs from the uploaded model, but too little could be compared."
    verification = Verification(
        outcome=outcome,
        detail=detail,
        limitations=tuple(gap.text for gap in reference.gaps),
        max_abs_error=check.largest_error if math.isfinite(check.largest_error) else None,
        first_divergence=next((each.partition for each in by_part if each.outcome == "failed"), None),
        cases=cases,
        outputs=tuple(outputs),
        partitions=tuple(by_part),
    )
    return check.with_accuracy(verification)


class _Check:
    def __init__(self, job: Job, reference: Reference, partitions: Sequence[PlannedPartition]) -> None:
        self._job = job
        self._parallelism = reference.parallelism
        self._costs = [cost_of(run.feeds) for run in reference.runs]
        self._reference = reference
        self._runs = reference.runs
        self._last = partitions[-1] if partitions else None
        self._stand_ins = stand_ins(job, partitions)
        arithmetic = chained_arithmetic(partitions, job.source.graph)
        self._comparator = Comparator(job, arithmetic, self._stand_ins.outputs)
        self._truths = reference.tensors(
            [name_of(value) for partition in partitions for value in partition.group.outputs]
        )
        self._chains: list[dict[str, Any]] = [dict(run.feeds) for run in reference.runs]
        self._broken: dict[int, str] = {}
        self.largest_error = 0.0

    def partition(
        self, partition: PlannedPartition, abandon: threading.Event, emulates: bool, network: Path | None
    ) -> list[Comparison]:
        """Also carries the chain on through this partition."""
        job, truths = self._job, self._truths
        arithmetic = arithmetic_of(partition.group.nodes, job.source.graph, partition.precision, {})
        comparator = Comparator(job, arithmetic)
        stock, plain = self._sessions(partition, emulates, network)
        literal = functools.cache(lambda number: plain().run(truths[number]))
        shaken = functools.cache(lambda number: _nudged_run(plain(), partition, truths[number]))
        optimised = functools.cache(lambda n: stock.run(truths[n]))

        # While a chain has not strayed from the reference, one run serves both checks.
        numbers = range(len(truths))
        strayed = [n for n in numbers if self._has_strayed(n, partition)]
        own = [literal if n in strayed and not partition.is_lowered else optimised for n in numbers]
        if literal in own:
            plain()

        def unless_abandoned(work: Callable[[int], Any], number: int) -> Any:
            if abandon.is_set():
                raise JobCancelledError("The verification was abandoned.")
            return work(number)

        carry = functools.partial(self._carry, stock, partition)
        work: list[tuple[Callable[[int], Any], int]] = [
            *zip(own, numbers, strict=True),
            *((carry, n) for n in strayed),
            *self._for_the_verdict(partition),
        ]
        tasks = [functools.partial(unless_abandoned, *each) for each in work]
        results = self._parallelism.run(tasks, [self._costs[n] for _, n in work])[: len(numbers)]
        for number in set(numbers).difference(strayed):
            self._chains[number].update(results[number])

        ordered = [comparator.in_order(*pair) for pair in zip(results, truths, strict=True)]
        literal_ordered = functools.cache(lambda n: comparator.in_order(literal(n), truths[n]))

        def differences(name: str) -> Iterator[TensorDifference]:
            for number, (run, truth) in enumerate(zip(self._runs, truths, strict=True)):
                one = comparator.measure(name, run.case.name, ordered[number][name], truth[name])
                if one.found.excess > 1 and (network or not partition.is_lowered):
                    # The optimiser rounds in its own way; what counts is the graph itself.
                    one = comparator.measure(name, run.case.name, literal_ordered(number)[name], truth[name])
                yield one

        def noises(name: str, numbers: Sequence[int]) -> Iterator[Difference]:
            for number in numbers:
                for variant in (shaken,) if partition.is_lowered else (optimised, shaken):
                    if (other := variant(number)) is not None:
                        other = comparator.in_order(other, literal(number))
                        yield comparator.difference(name, other[name], literal(number)[name])

        comparisons = []
        for name in [name for name in results[0] if name in truths[0]]:
            found = list(differences(name))
            missed = self._order(found) if any(each.found.excess > 1 for each in found) else []
            comparisons.append(comparator.conclude(found, noises(name, missed), partition=partition.id))
        # A tensor that a rewrite brought in has no counterpart, and is judged by what follows from it.
        for truth, outputs in zip(truths, results, strict=True):
            truth.update({name: value for name, value in outputs.items() if name not in truth})
        return comparisons

    def _for_the_verdict(self, partition: PlannedPartition) -> Iterator[tuple[Callable[[int], Any], int]]:
        """`end_to_end` will ask for this run, which can have a core that the last partition leaves free."""
        if partition is self._last:
            yield lambda n: self._reference.nudged(self._runs[n]), self._runs.index(self._reference.at_opt)

    def _sessions(
        self, partition: PlannedPartition, emulates: bool, network: Path | None
    ) -> tuple[CpuSession, Callable[[], CpuSession]]:
        """One as the runtime would open it, and one without optimisations that is opened when needed."""
        sessions, parallelism = self._job.sessions, self._parallelism
        if network:
            open_network = functools.partial(sessions.open_file, network, parallelism=parallelism)
            return open_network(optimised=True), functools.cache(open_network)
        lowered = partition.lowered if emulates else None
        # The optimiser could undo the rounding that emulates a lower precision.
        model = lowered.emulated if lowered else partition.bundled
        stock = sessions.open(model, optimised=not lowered, parallelism=parallelism)
        return stock, functools.cache(lambda: sessions.open(partition.exact, parallelism=parallelism))

    def end_to_end(self, *, partitions_agree: bool) -> list[Comparison]:
        comparisons = []
        for run, chain in zip(self._runs, self._chains, strict=True):
            chain.update(self._comparator.in_order(chain, run.outputs, partitions_agree=partitions_agree))
        for name in self._runs[0].outputs:
            found = [self._chained(number, name) for number in range(len(self._runs))]
            self.largest_error = max(self.largest_error, *(each.found.absolute for each in found))
            comparisons.append(
                self._comparator.conclude(found, self._noises(name, found), partitions_agree=partitions_agree)
            )
        return comparisons

    def with_accuracy(self, verification: Verification) -> Verification:
        results = dict(zip(self._runs, self._chains, strict=True))
        return with_accuracy(
            verification, self._job, self._reference, self._comparator, results, self._stand_ins.tensors
        )

    def _chained(self, number: int, name: str) -> TensorDifference:
        run = self._runs[number]
        one = self._comparator.measure(name, run.case.name, self._chains[number].get(name), run.outputs[name])
        if number not in self._broken:
            return one
        found = Difference(math.inf, math.inf, math.inf, 1.0, self._broken[number])
        return TensorDifference(name, one.case, found, one.tolerance)

    def _noises(self, name: str, found: Sequence[TensorDifference]) -> Iterator[Difference]:
        reference, runs = self._reference, self._runs
        if all(each.found.excess <= 1 for each in found):
            # Agreement may be luck, so one run still asks how much rounding matters.
            variants = iter([(reference.at_opt, reference.nudged(reference.at_opt))])
        else:
            variants = ((runs[n], other) for n in self._order(found) for other in reference.variants(runs[n]))
        for run, other in variants:
            if other is not None:
                ordered = self._comparator.in_order(other, run.outputs, partitions_agree=True)
                yield self._comparator.difference(name, ordered[name], run.outputs[name])

    def _order(self, differences: Sequence[TensorDifference]) -> list[int]:
        """In which to look for noise. Any case's noise may explain a miss, so cheap misses go first."""
        return sorted(
            range(len(differences)), key=lambda n: (differences[n].found.excess <= 1, self._costs[n])
        )

    def _has_strayed(self, number: int, partition: PlannedPartition) -> bool:
        chain, truth = self._chains[number], self._truths[number]
        return not all(_identical(chain.get(each.name), truth.get(each.name)) for each in partition.inputs)

    def _carry(self, session: CpuSession, partition: PlannedPartition, number: int) -> None:
        chain = self._chains[number]
        if number in self._broken:
            return
        try:
            chain.update(session.run(chain))
        except ExecutionError as error:
            self._broken[number] = f"The chain stops at {partition.id}: {error.detail[:300]}"


def _nudged_run(session: CpuSession, partition: PlannedPartition, truth: Tensors) -> Tensors | None:
    if (feeds := nudged({each.name: truth.get(each.name) for each in partition.inputs})) is not None:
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
