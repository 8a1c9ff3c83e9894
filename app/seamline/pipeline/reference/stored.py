"""The uploaded model's results in the cache, so that another precision or target need not run it again."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import platform
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from seamline.export.archive import sha256_of
from seamline.isolation.cores import usable_cores
from seamline.pipeline.cpu.sessions import RunModel, Tensors
from seamline.pipeline.job import Job
from seamline.pipeline.provenance import library_versions
from seamline.pipeline.source import digest
from seamline.pipeline.task import Cache
from seamline.pipeline.tensor_files import flattened, read_tensors, write_tensors


class StoredRuns:
    """An entry is the results of one run.

    It is found by the inputs themselves, wherever they came from. A run that fails is not stored,
    since the cause may have been the machine.
    """

    def __init__(self, job: Job, cache: Cache | None) -> None:
        self._job = job
        self._cache = cache if job.options.cache else None
        self._numbers = itertools.count()
        self._writer = ThreadPoolExecutor(1)

    def close(self) -> None:
        """Waits for what is still being stored."""
        self._writer.shutdown()

    def before(self, run: RunModel, settings: Any) -> RunModel:
        """`run`, unless its result is stored. `settings` is JSON data that says how it runs the model."""
        if (cache := self._cache) is None:
            return run

        def stored_or_run(feeds: Tensors) -> dict[str, Any]:
            outline, arrays = flattened(feeds)
            key = digest(self._basis, settings, outline, [hashlib.sha256(a).hexdigest() for a in arrays])
            path = self._job.task.workspace / f"reference-{next(self._numbers)}"
            with contextlib.suppress(OSError, ValueError, TypeError, RecursionError, MemoryError):
                if cache.get(key, path):
                    return _taken(path)
            results = run(feeds)
            self._writer.submit(_store, cache, key, path, dict(results))
            return results

        return stored_or_run

    @functools.cached_property
    def _basis(self) -> str:
        job = self._job
        operators = [sha256_of(path) for path in job.task.config.custom_op_libraries]
        model = job.fingerprints.exactly(job.source)
        return digest(model, library_versions(), np.__version__, operators, _processor())


def _taken(path: Path) -> dict[str, Any]:
    try:
        return read_tensors(path)
    finally:
        path.unlink()


def _store(cache: Cache, key: str, path: Path, results: Tensors) -> None:
    """An error here costs a later job the run, and this one nothing."""
    try:
        write_tensors(path, results)
        cache.put(key, path)
    finally:
        path.unlink(missing_ok=True)


def _processor() -> list[Any]:
    """ONNX Runtime chooses kernels by the instruction set, and its 8-bit ones differ in what they give."""
    features: list[str] = []
    with contextlib.suppress(OSError):
        features = re.findall(r"^(?:flags|Features)\b.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return [platform.machine(), features[:1] or platform.processor(), usable_cores()]
