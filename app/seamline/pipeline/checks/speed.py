"""The check that each engine is faster than ONNX Runtime, and the timing of the whole model."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from seamline.errors import ExecutionError
from seamline.pipeline.candidate import Candidate, Slower
from seamline.pipeline.checks.gpu import EngineRunner
from seamline.pipeline.cpu.sessions import Tensors
from seamline.pipeline.job import Job
from seamline.pipeline.planning.partitions import PlannedPartition
from seamline.runtime.program import Program
from seamline.schema.device import Measurement

# Two timings of the same work differ by about this much.
_NOISE = 0.05


class SpeedCheck:
    def __init__(self, job: Job, gpu: EngineRunner) -> None:
        self._job, self._gpu = job, gpu
        self._by_engine: dict[Path, Measurement | None] = {}

    def __call__(self, candidate: Candidate) -> Candidate:
        if candidate.has_failed:
            return candidate
        timed = {
            p: m for p in filter(self._gpu.executes, candidate.partitions) if (m := self._time_engine(p))
        }
        options = self._job.options
        # The user has decided what is kept, or this GPU does not speak for the other targets.
        is_kept = options.require_full or options.min_partition_size or len(options.targets) > 1
        findings = [
            Slower(
                partition,
                f"On {timing.device.name} its engine took {timing.latency.p50_ms:.3g} ms, and "
                f"{timing.baseline_provider} {timing.baseline.p50_ms:.3g} ms.",
            )
            for partition, timing in timed.items()
            if timing.speedup < 1 - _NOISE and not is_kept
        ]
        measurements = {partition.id: timing for partition, timing in timed.items()}
        return dataclasses.replace(candidate, findings=findings, measurements=measurements)

    def time_model(self, candidate: Candidate) -> Candidate:
        if candidate.has_failed or not candidate.measurements:
            return candidate
        self._job.log.enter("measure", "Timing the whole model")
        program = self._gpu.bundle_program(candidate.partitions)
        baseline = self._gpu.unpartitioned(program)
        timing = self._time("The model", program, baseline, self._gpu.reference.at_opt.feeds)
        return dataclasses.replace(candidate, measurement=timing)

    def _time_engine(self, partition: PlannedPartition) -> Measurement | None:
        gpu = self._gpu
        if (engine := partition.engines[gpu.target]) not in self._by_engine:
            self._job.log.enter("measure", f"Timing {partition.id}")
            whole = gpu.bundle_program([partition])
            alone, cases = (
                whole.only(whole.partitions[0]),
                gpu.feeds(partition.exact, partition.analysed.model),
            )
            at_opt = gpu.reference.runs.index(gpu.reference.at_opt)
            self._by_engine[engine] = self._time(partition.id, alone, alone, cases[at_opt]) if cases else None
        return self._by_engine[engine]

    def _time(self, subject: str, program: Program, baseline: Program, feeds: Tensors) -> Measurement | None:
        try:
            return self._gpu.process.measure(program, baseline, feeds)
        except ExecutionError as error:
            self._job.log.note(f"{subject} could not be timed. {error.detail[:300]}")
            return None
