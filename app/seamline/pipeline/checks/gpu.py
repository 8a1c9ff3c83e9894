"""What executing a job's engines takes: a GPU that loads them, programs, and their inputs."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import onnx_ir as ir

from seamline.errors import ExecutionError, IncompatibleBundleError
from seamline.graph.edges import name_of
from seamline.graph.save import Shipment
from seamline.graph.types import describe_tensor
from seamline.pipeline.build.engines import EngineBuilder
from seamline.pipeline.cpu.sessions import Tensors
from seamline.pipeline.execution.calls import GpuCalls
from seamline.pipeline.execution.local import LocalGpu
from seamline.pipeline.job import Job
from seamline.pipeline.planning.partitions import PlannedPartition, Profiles
from seamline.pipeline.reference.runs import Reference
from seamline.pipeline.task import Gpus
from seamline.runtime.compatibility import check_compatible
from seamline.runtime.program import Program
from seamline.schema.device import Device
from seamline.schema.manifest import Partition
from seamline.schema.tensor import PartitionInput, Tensor

_TRIVIAL = '<ir_version: 8, opset_import: ["": 17]> trivial(float[2] x) => (float[2] y) { y = Neg(x) }'


class EngineRunner:
    def __init__(self, job: Job, reference: Reference, target: str | None, gpus: Gpus) -> None:
        """`target` is the one of the job's targets whose engines load here."""
        self.reference, self.target = reference, target
        self.process = GpuCalls(gpus, target, job.task.workspace)
        self._job = job
        self._shipment = Shipment(Path(tempfile.mkdtemp(dir=job.task.workspace)))
        self._files: dict[str, list[Path]] = {}

    def executes(self, partition: PlannedPartition) -> bool:
        return partition.needs_engine and self._job.backends[partition.group.executor].executes_engines

    def feeds(self, piece: ir.Model, whole: ir.Model) -> list[Tensors]:
        """The inputs of a piece of `whole` in each of the reference's runs. Empty if it has others."""
        names = [name_of(value) for value in piece.graph.inputs]
        found = self.reference.tensors(names)
        if not found[0].keys() >= set(names):
            # A rewrite brought one in. All come from one run then, so that their shapes agree.
            made = {value.name for node in whole.graph for value in node.outputs}
            if not made | self.reference.runs[0].feeds.keys() >= set(names):
                return []
            session = self._job.sessions.open(whole, also=[name for name in names if name in made])
            found = [{**run.feeds, **session.run(run.feeds)} for run in self.reference.runs]
        return [{name: tensors[name] for name in names} for tensors in found]

    def engine_program(self, backend: str, model: ir.Model, profiles: Profiles, engine: Path) -> Program:
        inputs = []
        for value in model.graph.inputs:
            own = tuple(each[name_of(value)] for each in profiles if value.name in each)
            bounds = {"profiles": own or None, "is_shape_tensor": any(each.values for each in own)}
            inputs.append(PartitionInput(**dict(describe_tensor(value)), **bounds))
        entry = self._entry("the partition", backend, inputs, model, engine)
        return self._program(inputs, entry.outputs, [entry])

    def bundle_program(self, partitions: Sequence[PlannedPartition]) -> Program:
        """Each partition's ONNX is at the upload's precision, as it would be if it fell back."""
        entries = [
            self._entry(p.id, p.group.executor, p.inputs, p.exact, p.engines.get(self.target))
            for p in partitions
        ]
        outputs = [describe_tensor(value) for value in self._job.source.graph.outputs]
        return self._program(self._job.space.tensors, outputs, entries)

    def unpartitioned(self, program: Program) -> Program:
        path, *weights = self._shipment.write(self._job.source)
        whole = program.unpartitioned(path)
        return whole.model_copy(update={"files": whole.files | {each.name: each for each in weights}})

    def _known(self, path: Path, *weights: Path) -> str:
        self._files[path.name] = [path, *weights]
        return path.name

    def _entry(
        self, name: str, executor: str, inputs: Sequence[PartitionInput], model: ir.Model, engine: Path | None
    ) -> Partition:
        return Partition(
            id=name,
            executor=executor,
            nodes=(),
            inputs=tuple(inputs),
            outputs=tuple(map(describe_tensor, model.graph.outputs)),
            onnx=self._known(*self._shipment.write(model)),
            engine=self._known(engine) if engine else None,
        )

    def _program(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], entries: Sequence[Partition]
    ) -> Program:
        job, named = self._job, [name for entry in entries for name in (entry.onnx, entry.engine) if name]
        return Program(
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            partitions=tuple(entries),
            files={path.name: path for name in named for path in self._files[name]},
            tf32=job.options.tf32,
            version_compatible=any(b.toolchain((), None).version_compatible for b in job.backends.values()),
        )


@contextlib.contextmanager
def open_gpu(job: Job, reference: Future[Reference], engines: EngineBuilder) -> Iterator[EngineRunner | None]:
    """None where this machine cannot execute the job's engines."""
    obstacle = None
    remote = job.task.gpus
    devices = {each: job.device if remote is None else remote.get(each or "") for each in engines.targets}
    for target, device in devices.items():
        if device is None or not reference.result().runs:
            continue
        with contextlib.closing(LocalGpu(job.task.config, job.task.workspace)) as local:
            gpu = EngineRunner(
                job, reference.result(), target, local if remote is None else job.gpus or local
            )
            if not (obstacle := _obstacle(job, gpu, device, engines)):
                yield gpu
                job.log.warn(gpu.process.warnings)
                return
    if obstacle:
        job.log.note(f"This machine's GPU did not execute the engines. {obstacle}")
    yield None


def _obstacle(job: Job, gpu: EngineRunner, device: Device, engines: EngineBuilder) -> str | None:
    """Why even a trivial engine does not run here. Such a machine must not condemn the model's."""
    model, targets = ir.from_onnx_text(_TRIVIAL), (gpu.target,) if gpu.target else ()
    for backend in (backend for backend in job.backends.values() if backend.executes_engines):
        try:
            check_compatible(backend.toolchain(targets, job.device), backend.version(), device)
            if (result := engines.trial(backend.name, model, (), gpu.target)).fault:
                return result.error
            engine = engines.engine_of(backend.name, model, (), gpu.target)
            gpu.process.execute(gpu.engine_program(backend.name, model, (), engine), [{"x": np.ones(2, "f")}])
        except IncompatibleBundleError as error:
            return error.cause
        except ExecutionError as error:
            return error.detail
    return None
