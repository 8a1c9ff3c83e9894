"""A forge that executes what it builds, so that wrong numbers are repaired like a failed build."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from seamline.errors import ExecutionError, IncompatibleBundleError
from seamline.nvidia.device import find_device
from seamline.nvidia.editions import EDITIONS
from seamline.pipeline.build.engines import Failure, Forge
from seamline.pipeline.checks.gpu_process import GpuProcess
from seamline.pipeline.job import Job
from seamline.pipeline.planning.partitions import Part, Profiles
from seamline.pipeline.proof.examine import compare_engine, describe_miss
from seamline.pipeline.proof.rig import Rig
from seamline.pipeline.reference.runs import Reference
from seamline.pipeline.task import Builder, Cache
from seamline.runtime.compatibility import check_compatible
from seamline.schema.build import BuildResult
from seamline.schema.device import Device
from seamline.schema.options import Precision
from seamline.schema.report import Comparison

WRONG = "The engine fails on the GPU:"

_CANARY = '<ir_version: 8, opset_import: ["": 17]> canary(float[2] x) => (float[2] y) { y = Neg(x) }'


@dataclass(frozen=True)
class _Verdict:
    comparisons: Sequence[Comparison] = ()
    error: str = ""

    @property
    def result(self) -> BuildResult:
        return (
            BuildResult(fault="wrong_results", error=f"{WRONG} {self.error}") if self.error else BuildResult()
        )


class ProvingForge(Forge):
    times_engines = True

    def __init__(self, rig: Rig, local: Builder, shared: Builder | None, cache: Cache | None) -> None:
        super().__init__(rig.job, local, shared, cache)
        self.rig = rig
        self._verdicts: dict[Path, _Verdict] = {}
        # While wrong numbers are being located: the model that the trials are pieces of.
        self._suspect: ir.Model | None = None

    def comparisons(self, part: Part) -> list[Comparison]:
        """What executing the part's engine showed. Empty if it was not executed."""
        verdict = self._verdicts.get(part.engines[self.rig.target], _Verdict())
        return [each.model_copy(update={"partition": part.id}) for each in verdict.comparisons]

    def build(
        self, parts: Sequence[Part], meanwhile: Callable[[], None] | None = None
    ) -> tuple[list[Part], list[Failure]]:
        done, failures = super().build(parts, meanwhile)
        self.wait_for_cache()
        self._suspect = None
        for part in done:
            if part.engines and part.group.executor in EDITIONS:
                engine = part.engines[self.rig.target]
                precision = self._job.options.precision if part.is_reduced else "fp32"
                verdict = self._verdict(
                    part.group.executor, part.exact, part.profiles, engine, part.study.model, precision
                )
                if verdict.error:
                    failures.append(Failure(part, self.rig.target, verdict.result))
                    # Half precision has its own search, whose last resort is FP32.
                    self._suspect = None if part.is_reduced else part.study.model
        wrong = {failure.part for failure in failures}
        return [dataclasses.replace(part, engines={}) if part in wrong else part for part in done], failures

    def trial(self, backend: str, model: ir.Model, profiles: Profiles, target: str | None) -> BuildResult:
        result = super().trial(backend, model, profiles, target)
        if result.fault or self._suspect is None or target != self.rig.target or backend not in EDITIONS:
            return result
        engine = self._engine(self._key(backend, model, profiles, target))
        return self._verdict(backend, model, profiles, engine, self._suspect, "fp32").result

    def obstacle(self) -> str | None:
        """Why even a trivial engine does not run here. Such a machine must not condemn the model's."""
        model, target = ir.from_onnx_text(_CANARY), self.rig.target
        for backend in self._job.backends.keys() & EDITIONS.keys():
            if (result := super().trial(backend, model, (), target)).fault:
                return result.error
            program = self.rig.of_piece(
                backend, model, (), self._engine(self._key(backend, model, (), target))
            )
            try:
                self.rig.gpu.execute(program, [{"x": np.ones(2, np.float32)}])
            except ExecutionError as error:
                return error.detail
        return None

    def _verdict(
        self,
        backend: str,
        model: ir.Model,
        profiles: Profiles,
        engine: Path,
        whole: ir.Model,
        precision: Precision,
    ) -> _Verdict:
        if engine not in self._verdicts:
            self._verdicts[engine] = self._examine(backend, model, profiles, engine, whole, precision)
        return self._verdicts[engine]

    def _examine(
        self,
        backend: str,
        model: ir.Model,
        profiles: Profiles,
        engine: Path,
        whole: ir.Model,
        precision: Precision,
    ) -> _Verdict:
        try:
            cases = self.rig.feeds(model, whole)
            session = self._job.sessions.open(model)
            expected = [session.run(case) for case in cases or ()]
        except ExecutionError:
            # What ONNX Runtime cannot run is no fault of the engine, and the CPU's verification reports it.
            return _Verdict()
        if cases is None:
            return _Verdict()
        try:
            results = self.rig.gpu.execute(self.rig.of_piece(backend, model, profiles, engine), cases)
        except ExecutionError as error:
            return _Verdict(error=error.detail)
        comparisons = compare_engine(self.rig, model, cases, results, expected, precision)
        missed = [each for each in comparisons if each.outcome == "failed"]
        return _Verdict(comparisons, describe_miss(missed[0]) if missed else "")


@contextlib.contextmanager
def open_forge(
    job: Job, reference: Reference, local: Builder, shared: Builder | None, cache: Cache | None
) -> Iterator[Forge]:
    """A `ProvingForge` where this machine can run the job's engines, and a plain one elsewhere."""
    # Asking for the runs makes them, and without a GPU they can wait until the build has begun.
    device = find_device() if job.backends.keys() & EDITIONS.keys() else None
    device = device if device and reference.runs else None
    obstacle = None
    for target in (job.options.targets or (None,)) if device else ():
        if obstacle := _incompatibility(job, target, device):
            continue
        with contextlib.closing(GpuProcess(job.task.config, job.task.workspace)) as gpu:
            forge = ProvingForge(Rig(job, reference, target, gpu), local, shared, cache)
            if not (obstacle := forge.obstacle()):
                yield forge
                return
    if obstacle:
        job.journal.note(f"This machine's GPU did not execute the engines. {obstacle}")
    yield Forge(job, local, shared, cache)


def _incompatibility(job: Job, target: str | None, device: Device | None) -> str | None:
    for name in job.backends.keys() & EDITIONS.keys():
        backend = job.backends[name]
        try:
            check_compatible(
                backend.toolchain((target,) if target else (), device), backend.version(), device
            )
        except IncompatibleBundleError as error:
            return error.detail.partition(" Use such a GPU")[0]
    return None
