"""What a job's results were made with."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from importlib import metadata

from seamline.nvidia.device import find_device
from seamline.pipeline.job import Job
from seamline.pipeline.source import SOURCE, source_digest
from seamline.schema.manifest import Toolchain

_LIBRARIES = ("seamline", "onnx", "onnx-ir", "onnxruntime-gpu", "onnxruntime")


def versions(job: Job) -> dict[str, str]:
    backends = {
        name: backend.version() or "" for name, backend in job.backends.items() if backend.makes_engines
    }
    return backends | library_versions()


def toolchains(job: Job, targets: Sequence[str]) -> tuple[Toolchain, ...]:
    backends = job.backends.values()
    return tuple(
        backend.toolchain(targets, find_device() if backend.needs_gpu else None) for backend in backends
    )


@functools.cache
def library_versions() -> dict[str, str]:
    found = {SOURCE: source_digest()}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name.removesuffix("-gpu")] = metadata.version(name)
    return found
