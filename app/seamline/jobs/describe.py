"""Finding out what this machine can build. Native libraries are asked in a child process."""

from __future__ import annotations

import secrets
import socket
from datetime import UTC, datetime

from seamline.errors import InputError, choices
from seamline.isolation import Child
from seamline.reuse.key import installed_versions
from seamline.schema.device import Device
from seamline.schema.job import Worker, WorkerBackend
from seamline.store import ServiceSettings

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
        versions=installed_versions(settings),
        backends=tuple(backend for backend in found if backend.name in (settings.worker_backends or names)),
        device=device,
        slots=settings.worker_slots,
        started_at=now,
        seen_at=now,
    )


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
