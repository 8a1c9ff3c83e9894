"""Finding out what this machine can build. Native libraries are asked in a child process."""

from __future__ import annotations

import contextlib
import secrets
import socket
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version

from seamline.errors import InputError, choices
from seamline.export.archive import sha256_of
from seamline.isolation import Child
from seamline.pipeline.source import SOURCE, source_digest
from seamline.schema.device import Device
from seamline.schema.job import Worker, WorkerBackend
from seamline.store import ServiceSettings

_LIBRARIES = (
    "seamline",
    "onnx",
    "onnx-ir",
    "onnx-shape-inference",
    "onnxruntime",
    "onnxruntime-gpu",
    "numpy",
)
_SECONDS = 300


def describe_worker(settings: ServiceSettings) -> Worker:
    with Child("The search for backends") as child:
        found, device = child.call(_find_backends, seconds=_SECONDS)
    names = [backend.name for backend in found]
    for name in settings.worker_backends:
        if name not in names:
            raise InputError(
                f"SEAMLINE_WORKER_BACKENDS: '{name}' cannot run here: it is unknown, its library is not "
                f"installed, or it needs a GPU. {choices(name, names)}"
            )
    host, now = socket.gethostname(), datetime.now(UTC)
    return Worker(
        id=f"worker_{secrets.token_hex(6)}",
        host=host,
        versions=_versions(settings),
        backends=tuple(backend for backend in found if backend.name in (settings.worker_backends or names)),
        device=device,
        slots=settings.worker_slots,
        started_at=now,
        seen_at=now,
    )


def _versions(settings: ServiceSettings) -> dict[str, str]:
    versions = {SOURCE: source_digest()}
    for name in _LIBRARIES:
        with contextlib.suppress(PackageNotFoundError):
            versions[name] = version(name)
    for path in (*settings.custom_op_libraries, *settings.tensorrt_plugins):
        try:
            versions[str(path)] = sha256_of(path)[:16]
        except OSError as error:
            raise InputError(f"Cannot read the library {path}: {error.strerror}.") from None
    return versions


def _find_backends() -> tuple[tuple[WorkerBackend, ...], Device | None]:
    from seamline.backends.registry import available
    from seamline.nvidia.device import find_device

    device = find_device()
    usable = (backend for backend in available().values() if device or not backend.needs_gpu)
    return tuple(
        WorkerBackend(
            name=backend.name, version=found, needs_gpu=backend.needs_gpu, makes_engines=backend.makes_engines
        )
        for backend in usable
        if (found := backend.version()) is not None
    ), device
