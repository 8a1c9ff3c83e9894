"""Compiling partitions, and reading their networks back, in child processes of this one."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import psutil

from seamline.backends import registry
from seamline.collector import starting_up
from seamline.errors import BuildError, CrashError, MemoryLimitError, SeamlineError, TimeLimitError
from seamline.isolation import Child
from seamline.isolation.cores import usable_cores
from seamline.isolation.memory import HUGE_PAGES, KEEP_FREED, release_freed
from seamline.schema.build import BuildRequest, BuildResult, Fault
from seamline.schema.config import GIB, PipelineConfig

_FAULTS: dict[type[SeamlineError], Fault] = {
    BuildError: "error",
    CrashError: "crash",
    TimeLimitError: "timeout",
    MemoryLimitError: "memory",
}
MOST_AT_ONCE = 4
# A smaller partition builds in less time than another process takes to start.
_WORTH_A_PROCESS_BYTES = 2**23
_MEMORY_PER_WEIGHT_BYTE = 8


def worth_building_at_once(requests: Sequence[BuildRequest]) -> int:
    """As many as are large, within the cores and the memory that there are."""
    sizes = [sum(path.stat().st_size for path in (r.onnx, r.weights) if path) for r in requests]
    room = psutil.virtual_memory().available // (_MEMORY_PER_WEIGHT_BYTE * max(sizes, default=0) + GIB)
    large = sum(size >= _WORTH_A_PROCESS_BYTES for size in sizes)
    cores = usable_cores()
    # Verification has about one build's work to do, so it gets a core unless builds would queue for it.
    spared = large <= cores and any(request.shares_cores for request in requests)
    return max(1, min(large, room, cores - spared, MOST_AT_ONCE))


class LocalBuilder:
    def __init__(self, config: PipelineConfig) -> None:
        self._config = config
        self._children = [
            Child("The builder", config.memory_bytes, (*HUGE_PAGES, *KEEP_FREED)) for _ in range(MOST_AT_ONCE)
        ]
        self._turn = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def child(self) -> Child:
        """For other native work between builds, such as parsing."""
        return self._children[0]

    def warm(self) -> None:
        self.child.warm(_warm, self._config.default_backend)

    def close(self) -> None:
        for child in self._children:
            child.close()

    def build(
        self, requests: Sequence[BuildRequest], cancel: threading.Event | None = None
    ) -> list[BuildResult]:
        with self._turn:
            return self._build_all(requests, cancel)

    def _build_all(
        self, requests: Sequence[BuildRequest], cancel: threading.Event | None
    ) -> list[BuildResult]:
        # A builder that times kernels needs the GPU to itself.
        alone = len(requests) < 2 or any(registry.find(request.backend).needs_gpu for request in requests)
        width = 1 if alone else worth_building_at_once(requests)
        if width == 1:
            return [self._build(self.child, request, cancel) for request in requests]
        idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        for child in self._children[:width]:
            idle.put(child)

        def build(request: BuildRequest) -> BuildResult:
            child = idle.get()
            try:
                return self._build(child, request, cancel)
            finally:
                idle.put(child)

        with ThreadPoolExecutor(width) as pool:
            return list(pool.map(build, requests))

    def _build(self, child: Child, request: BuildRequest, cancel: threading.Event | None) -> BuildResult:
        start = time.monotonic()
        try:
            seconds = self._config.build_seconds
            warnings = child.call(_compile, request, self._config, seconds=seconds, cancel=cancel)
        except tuple(_FAULTS) as error:
            return BuildResult(
                fault=_FAULTS[type(error)], error=error.detail, seconds=time.monotonic() - start
            )
        return BuildResult(seconds=time.monotonic() - start, warnings=tuple(warnings))


# The rest runs in the child, which imports this file: it must not bring the whole pipeline with it.


@starting_up()
def _warm(backend: str) -> None:
    with contextlib.suppress(SeamlineError):
        registry.find(backend).warm()


def _compile(request: BuildRequest, config: PipelineConfig) -> list[str]:
    options = registry.parse_options(request.backend, request.backend_options)
    try:
        warnings = registry.find(request.backend)(options, config).compile(request)
    finally:
        release_freed()
    if not request.engine.is_file():
        raise BuildError(f"The backend '{request.backend}' wrote no engine.")
    # A plugin may end on a call whose result, such as a count of bytes, is no list of warnings.
    return list(map(str, warnings)) if isinstance(warnings, list | tuple) else []


def read_back(
    backend: str, options: Mapping[str, Any], config: PipelineConfig, file: Path, destination: Path
) -> Sequence[str]:
    instance = registry.find(backend)(registry.parse_options(backend, options), config)
    try:
        return list(instance.read_back(file, destination))
    except BuildError:
        raise
    except Exception as error:
        # The engine does not depend on its reader, so a fault here costs the level and not the job.
        raise BuildError(f"{type(error).__name__}: {error}") from error
    finally:
        release_freed()
