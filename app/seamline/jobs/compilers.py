"""A worker's compiler processes."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import JsonValue

from seamline.errors import JobCancelledError
from seamline.isolation.cores import usable_cores
from seamline.pipeline.build.local import MOST_AT_ONCE, LocalBuilder, worth_building_at_once
from seamline.pipeline.execution.local import run_on_gpu
from seamline.schema.build import BuildRequest, BuildResult
from seamline.schema.config import PipelineConfig
from seamline.schema.execution import GpuResult
from seamline.schema.job import Worker


@dataclass
class _Compiler:
    builder: LocalBuilder
    project: str | None = None


class Compilers:
    """A process stays warm between builds, and serves one project. All but the first start when needed."""

    def __init__(self, config: PipelineConfig, worker: Worker) -> None:
        # A builder that times kernels needs the GPU to itself.
        self._size = max(worker.slots, 1 if worker.device else min(usable_cores(), MOST_AT_ONCE))
        self._config = config
        self._idle = [_Compiler(LocalBuilder(config)) for _ in range(self._size)]
        self._returned = threading.Condition()
        if any(backend.makes_engines for backend in worker.backends):
            self._idle[0].builder.warm()

    def width(self, requests: Sequence[BuildRequest]) -> int:
        """How many of these are worth building at once.

        It asks no backend: loading a plugin here would hold the GIL, and with it the heartbeat.
        """
        return min(self._size, worth_building_at_once(requests))

    def prepare(self, project: str) -> None:
        """Have a process start up for this project, while its job is still reading the model."""
        with self._returned:
            if self._idle:
                compiler = self._take(project)
                self._idle.append(compiler)

    def build(self, project: str, request: BuildRequest, cancel: threading.Event) -> BuildResult:
        with self._lent(project, cancel) as builder:
            return builder.build([request], cancel=cancel)[0]

    def execute(
        self, project: str, work: Mapping[str, JsonValue], folder: Path, cancel: threading.Event
    ) -> GpuResult:
        """In a compiler's process, so that no build uses the GPU meanwhile."""
        with self._lent(project, cancel) as builder:
            return run_on_gpu(builder.child, work, folder, self._config, cancel)

    def close(self) -> None:
        with self._returned:
            while self._idle:
                self._idle.pop().builder.close()

    @contextlib.contextmanager
    def _lent(self, project: str, cancel: threading.Event) -> Iterator[LocalBuilder]:
        with self._returned:
            while not self._returned.wait_for(lambda: self._idle, timeout=0.1):
                if cancel.is_set():
                    raise JobCancelledError("The job was cancelled.")
            compiler = self._take(project)
        try:
            yield compiler.builder
        finally:
            with self._returned:
                self._idle.append(compiler)
                self._returned.notify()

    def _take(self, project: str) -> _Compiler:
        """The project's own, or else the one that has been idle longest."""
        compiler = next((c for c in reversed(self._idle) if c.project == project), self._idle[0])
        self._idle.remove(compiler)
        if compiler.project != project:
            if compiler.project is not None:
                compiler.builder.close()
            compiler.project = project
            compiler.builder.warm()
        return compiler
