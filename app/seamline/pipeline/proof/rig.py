"""What executing a job's engines takes: inputs for any piece of its graph, and programs for the GPU."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from seamline.graph.edges import name_of
from seamline.graph.types import describe_tensor
from seamline.pipeline.checks.gpu_process import GpuProcess
from seamline.pipeline.job import Job
from seamline.pipeline.planning.partitions import Part, Profiles
from seamline.pipeline.reference.runs import Reference
from seamline.runtime.program import Program
from seamline.schema.manifest import Partition
from seamline.schema.tensor import PartitionInput, Tensor


class Rig:
    def __init__(self, job: Job, reference: Reference, target: str | None, gpu: GpuProcess) -> None:
        """`target` is the one of the job's targets whose engines load here."""
        self.job, self.reference, self.target, self.gpu = job, reference, target, gpu
        self._numbers = itertools.count()

    @property
    def usual(self) -> int:
        """The number of the reference's run at the usual shapes."""
        return self.reference.runs.index(self.reference.usual)

    def feeds(self, piece: ir.Model, whole: ir.Model) -> list[dict[str, Any]] | None:
        """The inputs of a piece of `whole` in each of the reference's runs. None if it has others."""
        names = [name_of(value) for value in piece.graph.inputs]
        found = self.reference.tensors(names)
        if not found[0].keys() >= set(names):
            # A rewrite brought one in. All come from one run then, so that their shapes agree.
            made = {value.name for node in whole.graph for value in node.outputs}
            if not made | self.reference.runs[0].feeds.keys() >= set(names):
                return None
            session = self.job.sessions.open(whole, also=[name for name in names if name in made])
            found = [{**run.feeds, **session.run(run.feeds)} for run in self.reference.runs]
        return [{name: tensors[name] for name in names} for tensors in found]

    def of_piece(self, backend: str, model: ir.Model, profiles: Profiles, engine: Path) -> Program:
        """One engine alone."""
        inputs = []
        for value in model.graph.inputs:
            own = tuple(each[name_of(value)] for each in profiles if value.name in each)
            bounds = {"profiles": own or None, "is_shape_tensor": any(each.values for each in own)}
            inputs.append(PartitionInput(**dict(describe_tensor(value)), **bounds))
        files: dict[str, Path] = {}
        partition = self._partition("the partition", backend, inputs, model, engine, files)
        return self._program(inputs, partition.outputs, [partition], files)

    def of_parts(self, parts: Sequence[Part]) -> Program:
        """The whole model. Each part's ONNX is at the upload's precision, as it would be if handed back."""
        files: dict[str, Path] = {}
        partitions = [
            self._partition(p.id, p.group.executor, p.inputs, p.exact, p.engines.get(self.target), files)
            for p in parts
        ]
        outputs = [describe_tensor(value) for value in self.job.source.graph.outputs]
        return self._program(self.job.space.tensors, outputs, partitions, files)

    def written(self, model: ir.Model) -> Path:
        return self.job.scratch.write(model, f"proof-{next(self._numbers)}")

    def _partition(
        self,
        name: str,
        executor: str,
        inputs: Sequence[PartitionInput],
        model: ir.Model,
        engine: Path | None,
        files: dict[str, Path],
    ) -> Partition:
        onnx = self.written(model)
        files |= {str(path): path for path in (onnx, engine) if path}
        return Partition(
            id=name,
            executor=executor,
            nodes=(),
            inputs=tuple(inputs),
            outputs=tuple(map(describe_tensor, model.graph.outputs)),
            onnx=str(onnx),
            engine=str(engine) if engine else None,
        )

    def _program(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        partitions: Sequence[Partition],
        files: dict[str, Path],
    ) -> Program:
        job, config = self.job, self.job.task.config
        return Program(
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            partitions=tuple(partitions),
            files=files,
            tf32=job.options.tf32,
            version_compatible=any(b.toolchain((), None).version_compatible for b in job.backends.values()),
            custom_op_libraries=config.custom_op_libraries,
            tensorrt_plugins=config.tensorrt_plugins,
        )
