"""What executing a job's engines takes: the targets with a GPU that loads them, and their inputs."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import onnx_ir as ir

from seamline.errors import ExecutionError, IncompatibleBundleError
from seamline.graph.edges import name_of
from seamline.pipeline.build.engines import EngineBuilder
from seamline.pipeline.cpu.sessions import Tensors
from seamline.pipeline.execution.calls import GpuCalls, Target, Workload
from seamline.pipeline.execution.local import LocalGpu
from seamline.pipeline.execution.programs import Programs
from seamline.pipeline.job import Job
from seamline.pipeline.reference.runs import Reference
from seamline.pipeline.task import Gpus
from seamline.runtime.compatibility import check_compatible
from seamline.runtime.program import Program
from seamline.schema.device import Device

_TRIVIAL = '<ir_version: 8, opset_import: ["": 17]> trivial(float[2] x) => (float[2] y) { y = Neg(x) }'


class EngineRunner:
    """It waits for neither a GPU nor the reference until there are engines to execute."""

    def __init__(
        self,
        job: Job,
        reference: Future[Reference],
        engines: EngineBuilder,
        devices: Mapping[Target, Device],
        gpus: Gpus,
        folder: Path,
    ) -> None:
        self._job, self._reference, self._devices = job, reference, devices
        self.calls, self.programs = GpuCalls(gpus, folder), Programs(job, folder)
        self.obstacles: dict[Target, str] = {}
        """Why even a trivial engine does not run for a target. Such a GPU must not condemn the model's."""
        # Built now, since later the process that builds them reads networks.
        self._trivial = list(self._trivial_programs(engines))

    @property
    def reference(self) -> Reference:
        return self._reference.result()

    @functools.cached_property
    def targets(self) -> list[Target]:
        """Those whose engines can be executed."""
        if not self.reference.runs:
            return []
        workloads = [Workload(each, [{"x": np.ones(2, "f")}]) for each in self._trivial if each]
        for results in self.calls.execute(workloads):
            self.obstacles |= {t: r.detail for t, r in results.items() if isinstance(r, ExecutionError)}
        return [target for target in self._devices if target not in self.obstacles]

    def name(self, target: Target) -> str:
        return f"the GPU for {target}" if len(self._job.options.targets) > 1 else "the GPU"

    def feeds(self, piece: ir.Model, whole: ir.Model) -> list[Tensors]:
        """The inputs of a piece of `whole` in each of the reference's runs. Empty if it has others."""
        names = [name_of(value) for value in piece.graph.inputs]
        found = self.reference.tensors(names)
        if not found[0].keys() >= set(names):
            # A rewrite brought one in. All come from one run then, so that their shapes agree.
            made = {value.name for node in whole.graph for value in node.outputs}
            if not made | self.reference.runs[0].feeds.keys() >= set(names):
                return []
            try:
                session = self._job.sessions.open(whole, also=[name for name in names if name in made])
                found = [{**run.feeds, **session.run(run.feeds)} for run in self.reference.runs]
            except ExecutionError:
                # The graph check reports it.
                return []
        return [{name: tensors[name] for name in names} for tensors in found]

    def _trivial_programs(self, engines: EngineBuilder) -> Iterator[dict[Target, Program]]:
        job, model = self._job, ir.from_onnx_text(_TRIVIAL)
        for backend in (backend for backend in job.backends.values() if backend.executes_engines):
            programs = {}
            for target, device in self._devices.items():
                # What the engines are built for depends on this machine's GPU, never on another's.
                toolchain = backend.toolchain((target,) if target else (), job.device)
                try:
                    check_compatible(toolchain, backend.version(), device)
                except IncompatibleBundleError as error:
                    self.obstacles[target] = error.cause
                    continue
                if (result := engines.trial(backend.name, model, (), target)).fault:
                    self.obstacles[target] = result.error
                    continue
                engine = engines.engine_of(backend.name, model, (), target)
                programs[target] = self.programs.of_engine("a trivial graph", backend.name, model, (), engine)
            yield programs


@contextlib.contextmanager
def open_gpus(
    job: Job, reference: Future[Reference], engines: EngineBuilder
) -> Iterator[EngineRunner | None]:
    """None where no target has a GPU."""
    task, remote = job.task, job.task.gpus
    offered = {each: job.device if remote is None else remote.get(each or "") for each in engines.targets}
    devices = {target: device for target, device in offered.items() if device}
    if not devices or not any(backend.executes_engines for backend in job.backends.values()):
        yield None
        return
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=task.workspace)))
        gpus = (
            stack.enter_context(contextlib.closing(LocalGpu(task.config, folder)))
            if remote is None
            else job.gpus
        )
        assert gpus is not None, "A task that names GPUs comes with a way to reach them."
        yield (runner := EngineRunner(job, reference, engines, devices, gpus, folder))
    job.log.warn(runner.calls.warnings)
    for target, obstacle in runner.obstacles.items():
        gpu = (
            "This machine's GPU" if remote is None else f"Another machine's GPU, the {devices[target].name},"
        )
        which = f" for {target}" if len(job.options.targets) > 1 else ""
        job.log.note(f"{gpu} did not execute the engines{which}. {obstacle}")
