"""The check that each engine computes what its partition's graph does. It needs the target's GPU."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from seamline.comparison.difference import nudged
from seamline.comparison.engines import EngineComparator, describe_miss
from seamline.errors import ExecutionError
from seamline.graph.edges import random_tensors
from seamline.pipeline.build.engines import EngineBuilder
from seamline.pipeline.candidate import Candidate, EngineFault
from seamline.pipeline.checks.gpu import EngineRunner
from seamline.pipeline.cpu.sessions import Tensors
from seamline.pipeline.cpu.unrounded import has_quantisers, unrounded
from seamline.pipeline.execution.calls import Outputs, Target, Workload
from seamline.pipeline.job import Job
from seamline.pipeline.planning.partitions import PlannedPartition, Profiles
from seamline.pipeline.precision.arithmetic import arithmetic_of
from seamline.schema.build import BuildResult
from seamline.schema.options import QUANTISED, Precision
from seamline.schema.report import Comparison


@dataclasses.dataclass(frozen=True, eq=False)
class _Piece:
    """A partition, or some of its nodes."""

    partition: PlannedPartition
    model: ir.Model
    """Quantised, or at the upload's precision."""
    profiles: Profiles
    precision: Precision
    engines: Mapping[Target, Path]


@dataclasses.dataclass(frozen=True)
class _Outcome:
    result: BuildResult = dataclasses.field(default_factory=BuildResult)
    comparisons: Sequence[Comparison] = ()


class EngineCheck:
    def __init__(self, job: Job, gpu: EngineRunner, engines: EngineBuilder) -> None:
        self._job, self._gpu, self._engines = job, gpu, engines
        self._outcomes: dict[Path, _Outcome] = {}

    def __call__(self, candidate: Candidate) -> Candidate:
        partitions = list(filter(self._gpu.programs.executes, candidate.partitions))
        if not partitions or not (targets := self._gpu.targets):
            return candidate
        if self._job.device:
            # Storing engines must not go on while this machine times them.
            self._engines.wait_for_cache()
        self._job.log.enter("verify", "Executing the engines")
        self._check(
            [
                _Piece(
                    p,
                    p.given if p.precision in QUANTISED else p.exact,
                    p.profiles,
                    p.precision,
                    {target: p.engines[target] for target in targets},
                )
                for p in partitions
            ]
        )
        findings, comparisons = [], {}
        for partition in partitions:
            outcomes = {target: self._outcomes[partition.engines[target]] for target in targets}
            comparisons[partition.id] = [
                each.model_copy(update={"partition": partition.id, "target": target})
                for target, outcome in outcomes.items()
                for each in outcome.comparisons
            ]
            # One target's fault is repaired at a time. The next round checks them all again.
            if wrong := [target for target, outcome in outcomes.items() if outcome.result.fault]:
                retry = functools.partial(self._retry, partition, wrong[0])
                findings.append(EngineFault(partition, outcomes[wrong[0]].result, retry))
        return dataclasses.replace(candidate, findings=findings, engine_comparisons=comparisons)

    def _retry(
        self,
        partition: PlannedPartition,
        target: Target,
        exact: ir.Model,
        given: ir.Model,
        profiles: Profiles,
    ) -> BuildResult:
        request = (partition.group.executor, given, profiles, target)
        if (result := self._engines.trial(*request)).fault:
            return result
        precision = "fp32" if given is exact else partition.precision
        graph, engine = given if precision in QUANTISED else exact, self._engines.engine_of(*request)
        self._check([_Piece(partition, graph, profiles, precision, {target: engine})])
        return self._outcomes[engine].result

    def _check(self, pieces: Sequence[_Piece]) -> None:
        """Leaves an outcome for each of their engines."""
        gpu, workloads = self._gpu, {}
        for piece in pieces:
            new = {target: path for target, path in piece.engines.items() if path not in self._outcomes}
            self._outcomes |= dict.fromkeys(new.values(), _Outcome())
            if new and (cases := gpu.feeds(piece.model, piece.partition.analysed.model)):
                graph = ("the partition", piece.partition.group.executor, piece.model, piece.profiles)
                programs = {target: gpu.programs.of_engine(*graph, path) for target, path in new.items()}
                workloads[piece] = Workload(programs, cases)
        for piece, results in zip(workloads, gpu.calls.execute([*workloads.values()]), strict=True):
            outcomes = self._compare(piece, workloads[piece].cases, results)
            self._outcomes |= {piece.engines[target]: outcome for target, outcome in outcomes}

    def _compare(
        self, piece: _Piece, cases: Sequence[Tensors], results: Mapping[Target, Outputs | ExecutionError]
    ) -> Iterator[tuple[Target, _Outcome]]:
        job, model = self._job, piece.model
        try:
            plain = job.sessions.open(model)
            expected = [plain.run(case) for case in cases]
        except ExecutionError:
            # What ONNX Runtime cannot run is no fault of the engine, and the graph check reports it.
            return
        optimised = functools.cache(lambda: job.sessions.open(model, optimised=True))

        @functools.cache
        def variants(number: int) -> list[Tensors]:
            found: list[Tensors] = []
            with contextlib.suppress(ExecutionError):
                if (feeds := nudged(cases[number])) is not None:
                    found.append(plain.run(feeds))
                found.append(optimised().run(cases[number]))
                if has_quantisers(model):
                    found.append(job.sessions.open(unrounded(model)).run(cases[number]))
            return found

        # Quantised weights alone are the same in the engine as in its graph.
        precision = "fp32" if piece.precision in QUANTISED else piece.precision
        comparator = EngineComparator(job, arithmetic_of(model.graph, job.source.graph, precision, {}))
        names, random = [run.case.name for run in self._gpu.reference.runs], random_tensors(model.graph)
        for target, outputs in results.items():
            if isinstance(outputs, ExecutionError):
                found, errors = [], [outputs.detail]
            else:
                found = comparator.compare(names, outputs, expected, variants, random=random)
                errors = [describe_miss(each) for each in found if each.outcome == "failed"]
            if errors:
                error = f"The engine fails on {self._gpu.name(target)}: {errors[0]}"
                yield target, _Outcome(BuildResult(fault="wrong_results", error=error), found)
            else:
                yield target, _Outcome(comparisons=found)
