"""The check that each engine is faster than ONNX Runtime, and the timing of the whole model."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from seamline.errors import ExecutionError
from seamline.pipeline.candidate import Candidate, Slower
from seamline.pipeline.checks.gpu import EngineRunner
from seamline.pipeline.execution.calls import Target, Workload
from seamline.pipeline.job import Job
from seamline.pipeline.planning.partitions import PlannedPartition
from seamline.report.wording import count
from seamline.schema.device import Measurement

# Two timings of the same work differ by about this much.
_NOISE = 0.05


class SpeedCheck:
    def __init__(self, job: Job, gpu: EngineRunner) -> None:
        self._job, self._gpu = job, gpu
        self._by_engines: dict[tuple[Path, ...], list[Measurement]] = {}

    def __call__(self, candidate: Candidate) -> Candidate:
        if candidate.has_failed or not candidate.engine_comparisons:
            return candidate
        partitions = list(filter(self._gpu.programs.executes, candidate.partitions))
        self._time_engines([each for each in partitions if _engines(each) not in self._by_engines])
        timed = {p: found for p in partitions if (found := self._by_engines.get(_engines(p)))}
        options = self._job.options
        # The user has decided what is kept.
        is_kept = options.require_full or options.min_partition_size
        findings = [
            Slower(partition, " ".join(map(_describe, timings)))
            for partition, timings in timed.items()
            # The targets share one plan, and no GPU speaks for another.
            if sum(each.speedup < 1 - _NOISE for each in timings) == len(partition.engines) and not is_kept
        ]
        measurements = {partition.id: timings for partition, timings in timed.items()}
        return dataclasses.replace(candidate, findings=findings, engine_measurements=measurements)

    def time_model(self, candidate: Candidate) -> Candidate:
        if candidate.has_failed or not candidate.engine_measurements:
            return candidate
        job, gpu = self._job, self._gpu
        job.log.enter("measure", "Timing the whole model")
        programs = gpu.programs.of_bundle(candidate.partitions, gpu.targets)
        baseline = gpu.programs.of_graph("the model", job.space.tensors, job.source)
        (results,) = gpu.calls.measure([Workload(programs, [gpu.reference.at_opt.feeds], baseline)])
        return dataclasses.replace(candidate, measurements=self._taken("The model", results))

    def _time_engines(self, partitions: Sequence[PlannedPartition]) -> None:
        gpu, workloads = self._gpu, {}
        at_opt = gpu.reference.runs.index(gpu.reference.at_opt)
        for p in partitions:
            if cases := gpu.feeds(p.exact, p.analysed.model):
                programs = {
                    target: gpu.programs.of_engine(
                        p.id, p.group.executor, p.exact, p.profiles, p.engines[target]
                    )
                    for target in gpu.targets
                }
                workloads[p] = Workload(
                    programs, [cases[at_opt]], gpu.programs.of_graph(p.id, p.inputs, p.exact)
                )
        if workloads:
            self._job.log.enter("measure", f"Timing {count(len(workloads) * len(gpu.targets), 'engine')}")
        for partition, results in zip(workloads, gpu.calls.measure([*workloads.values()]), strict=True):
            self._by_engines[_engines(partition)] = self._taken(partition.id, results)

    def _taken(
        self, subject: str, results: Mapping[Target, Measurement | ExecutionError]
    ) -> list[Measurement]:
        for target, each in results.items():
            if isinstance(each, ExecutionError):
                self._job.log.note(
                    f"{subject} could not be timed on {self._gpu.name(target)}. {each.detail[:300]}"
                )
        return [each for each in results.values() if isinstance(each, Measurement)]


def _engines(partition: PlannedPartition) -> tuple[Path, ...]:
    return tuple(partition.engines.values())


def _describe(timing: Measurement) -> str:
    return (
        f"On {timing.device.name} its engine took {timing.latency.p50_ms:.3g} ms, and "
        f"{timing.baseline_provider} {timing.baseline.p50_ms:.3g} ms."
    )
