"""What a backend's parser makes of a graph, read back as ONNX for verification to run."""

from __future__ import annotations

import uuid
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from seamline.errors import BuildError, ChildError
from seamline.pipeline.build.local import read_back
from seamline.pipeline.cpu.bfloat16 import compute_in_float, holds_bfloat16
from seamline.pipeline.job import Job


@dataclass(frozen=True)
class ReadBack:
    path: Path | None = None
    """Of a model that ONNX Runtime can run on a CPU. None where the network could not be read."""
    unread: tuple[str, ...] = ()
    """Each layer that could not be read, or else what went wrong."""


class NetworkReader:
    """It uses the job's child, so nothing else may while it reads."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._found: dict[tuple[str, Path], ReadBack] = {}

    def read(self, backend: str, model: ir.Model, file: Path) -> ReadBack:
        """`file` holds `model`, and is read only once."""
        if (backend, file) not in self._found:
            self._found[backend, file] = self._read(backend, model, file)
        return self._found[backend, file]

    def _read(self, backend: str, model: ir.Model, file: Path) -> ReadBack:
        job, config = self._job, self._job.task.config
        name = f"network-{uuid.uuid4().hex}"
        folder = file.parent if job.backends[backend].reads_back_in_place else job.task.workspace / name
        folder.mkdir(exist_ok=True)
        path = folder / f"{name}.onnx"
        options = job.backends[backend].options.model_dump(mode="json")
        try:
            unread = job.child.call(
                read_back, backend, options, config, file, path, seconds=config.build_seconds
            )
        except (BuildError, ChildError) as error:
            return ReadBack(unread=(f"Reading it failed. {error.detail[:300]}",))
        if unread:
            return ReadBack(unread=tuple(unread))
        if holds_bfloat16(model):
            network = ir.load(path)
            compute_in_float(network)
            ir.save(network, path)
        return ReadBack(path)
