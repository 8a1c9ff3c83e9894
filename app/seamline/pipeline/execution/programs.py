"""A job's partitions as programs for a GPU. Each names only the files that running it opens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from seamline.graph.edges import name_of
from seamline.graph.save import Shipment
from seamline.graph.types import describe_tensor
from seamline.pipeline.execution.calls import Target
from seamline.pipeline.job import Job
from seamline.pipeline.planning.partitions import PlannedPartition, Profiles
from seamline.runtime.program import Program
from seamline.schema.manifest import REMAINDER, Partition
from seamline.schema.tensor import PartitionInput, Tensor

# A partition, and its files.
_Entry = tuple[Partition, Sequence[Path]]


class Programs:
    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._shipment = job, Shipment(folder)

    def executes(self, partition: PlannedPartition) -> bool:
        return partition.needs_engine and self._job.backends[partition.group.executor].executes_engines

    def of_engine(
        self, name: str, backend: str, model: ir.Model, profiles: Profiles, engine: Path
    ) -> Program:
        inputs = []
        for value in model.graph.inputs:
            own = tuple(each[name_of(value)] for each in profiles if value.name in each)
            bounds = {"profiles": own or None, "is_shape_tensor": any(each.values for each in own)}
            inputs.append(PartitionInput(**dict(describe_tensor(value)), **bounds))
        return self._alone(_with_engine(name, backend, inputs, model, engine))

    def of_graph(self, name: str, inputs: Sequence[Tensor], model: ir.Model) -> Program:
        """For ONNX Runtime alone."""
        return self._alone(self._with_graph(name, [PartitionInput(**dict(each)) for each in inputs], model))

    def of_bundle(
        self, partitions: Sequence[PlannedPartition], targets: Sequence[Target]
    ) -> dict[Target, Program]:
        graphs = {p: self._with_graph(p.id, p.inputs, p.exact) for p in partitions if not self.executes(p)}
        outputs = [describe_tensor(value) for value in self._job.source.graph.outputs]
        programs = {}
        for target in targets:
            entries = [
                graphs.get(p) or _with_engine(p.id, p.group.executor, p.inputs, p.exact, p.engines[target])
                for p in partitions
            ]
            programs[target] = self._program(self._job.space.tensors, outputs, entries)
        return programs

    def _with_graph(self, name: str, inputs: Sequence[PartitionInput], model: ir.Model) -> _Entry:
        files = self._shipment.write(model)
        return _partition(name, REMAINDER, inputs, model, {"onnx": files[0].name}), files

    def _alone(self, entry: _Entry) -> Program:
        return self._program(entry[0].inputs, entry[0].outputs, [entry])

    def _program(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], entries: Sequence[_Entry]
    ) -> Program:
        job = self._job
        return Program(
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            partitions=tuple(partition for partition, _ in entries),
            files={path.name: path for _, files in entries for path in files},
            tf32=job.options.tf32,
            version_compatible=any(b.toolchain((), None).version_compatible for b in job.backends.values()),
        )


def _with_engine(
    name: str, backend: str, inputs: Sequence[PartitionInput], model: ir.Model, engine: Path
) -> _Entry:
    return _partition(name, backend, inputs, model, {"engine": engine.name}), [engine]


def _partition(
    name: str, executor: str, inputs: Sequence[PartitionInput], model: ir.Model, file: Mapping[str, str]
) -> Partition:
    return Partition(
        id=name,
        executor=executor,
        nodes=(),
        inputs=tuple(inputs),
        outputs=tuple(map(describe_tensor, model.graph.outputs)),
        onnx=file.get("onnx"),
        engine=file.get("engine"),
    )
