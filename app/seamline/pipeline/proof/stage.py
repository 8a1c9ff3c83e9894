"""The GPU's part of the verify stage, and the measure stage."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from seamline.errors import ExecutionError
from seamline.graph.edges import name_of
from seamline.partition.selector import Refusal
from seamline.pipeline.build.engines import Forge
from seamline.pipeline.checks.gpu_process import is_slower
from seamline.pipeline.checks.graphs import verify
from seamline.pipeline.cpu.sessions import Tensors
from seamline.pipeline.planning.partitions import Part, make_parts
from seamline.pipeline.planning.placement import place
from seamline.pipeline.proof.forge import ProvingForge
from seamline.pipeline.proof.rig import Rig
from seamline.pipeline.proof.verdict import verify_on_gpu
from seamline.pipeline.repair import Healed
from seamline.runtime.program import Program, has_engine
from seamline.schema.device import Measurement
from seamline.schema.report import Verification


@dataclass(frozen=True)
class Measured:
    whole: Measurement | None = None
    by_partition: Mapping[str, Measurement] = field(default_factory=dict)


def prove(
    healed: Healed, forge: Forge, settle: Callable[[Healed], tuple[Healed, Verification]]
) -> tuple[Healed, Verification, Measured]:
    """`settle` brings FP32 parts to the job's precision and verifies them on the CPU.

    Without a GPU, that is all. With one, it is done again after slower partitions are handed back.
    """
    result, verification = settle(healed)
    if not isinstance(forge, ProvingForge):
        return result, verification, Measured()
    rig, timings = forge.rig, _Timings(forge.rig)
    if verification.outcome != "failed" and (lighter := _hand_back(result, timings, forge)):
        healed = lighter
        result, verification = settle(healed)
    proven = verify_on_gpu(forge, result.parts, verification)
    if proven.outcome == "failed" != verification.outcome and any(part.is_reduced for part in result.parts):
        rig.job.journal.note(
            f"{rig.job.options.precision.upper()} failed on the GPU, so FP32 is kept. {proven.detail}"
        )
        result = healed
        proven = verify_on_gpu(forge, result.parts, verify(rig.job, result.parts, rig.reference))
    measured = Measured() if proven.outcome == "failed" else timings.all(result.parts)
    rig.job.journal.warn(rig.gpu.warnings)
    return result, proven, measured


class _Timings:
    def __init__(self, rig: Rig) -> None:
        self._rig = rig
        self._by_engine: dict[Path, Measurement | None] = {}

    def each(self, parts: Sequence[Part]) -> dict[str, Measurement]:
        rig, found = self._rig, {}
        program = rig.of_parts(parts)
        for part, partition in zip(parts, program.partitions, strict=True):
            if not has_engine(partition):
                continue
            engine = part.engines[rig.target]
            if engine not in self._by_engine:
                rig.job.journal.enter("measure", f"Timing {part.id}")
                alone, cases = program.only(partition), rig.feeds(part.exact, part.study.model)
                self._by_engine[engine] = (
                    self._time(part.id, alone, alone, cases[rig.usual]) if cases else None
                )
            if measurement := self._by_engine[engine]:
                found[part.id] = measurement
        return found

    def all(self, parts: Sequence[Part]) -> Measured:
        rig, by_partition = self._rig, self.each(parts)
        if not by_partition:
            return Measured()
        rig.job.journal.enter("measure", "Timing the whole model")
        program = rig.of_parts(parts)
        baseline = program.unpartitioned(rig.written(rig.job.source))
        return Measured(
            self._time("The model", program, baseline, rig.reference.runs[rig.usual].feeds), by_partition
        )

    def _time(self, subject: str, program: Program, baseline: Program, feeds: Tensors) -> Measurement | None:
        try:
            return self._rig.gpu.measure(program, baseline, feeds)
        except ExecutionError as error:
            self._rig.job.journal.note(f"{subject} could not be timed. {error.detail[:300]}")
            return None


def _hand_back(healed: Healed, timings: _Timings, forge: Forge) -> Healed | None:
    """The FP32 parts of a plan without the partitions that ONNX Runtime runs faster, if there are any."""
    layout = healed.layout
    options = layout.study.job.options
    # The user has decided what is kept, or this GPU does not speak for the other targets.
    if options.require_full or options.min_partition_size or len(options.targets) > 1:
        return None
    measured, bans = timings.each(healed.parts), {}
    for part in healed.parts:
        if (timing := measured.get(part.id)) and is_slower(timing):
            detail = (
                f"On {timing.device.name} its engine took {timing.latency.p50_ms:.3g} ms, and "
                f"{timing.baseline_provider} {timing.baseline.p50_ms:.3g} ms."
            )
            # Other engines may repeat the shape arithmetic among its nodes.
            own = [node for node in part.group.own_nodes if node not in part.study.analysis.repeatable]
            for node in own or part.group.own_nodes:
                bans[part.group.executor, name_of(node)] = Refusal("slower", detail)
    if not bans:
        return None
    layout = place(
        layout.study, dataclasses.replace(layout.constraints, bans={**layout.constraints.bans, **bans})
    )
    parts, failures = forge.build(make_parts(layout))
    return None if failures else Healed(layout, parts, healed.repairs)
