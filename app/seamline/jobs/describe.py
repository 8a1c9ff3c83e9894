"""Finding out what this machine can build. Native libraries are asked in a child process."""

from __future__ import annotations

import logging
import os
import secrets
import socket
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from seamline.errors import InputError, choices
from seamline.isolation import Child
from seamline.reuse.key import installed_versions
from seamline.schema.device import Device
from seamline.schema.job import Worker, WorkerBackend

if TYPE_CHECKING:
    # The child that looks for backends imports this module, and has no use for SQLAlchemy.
    from seamline.store import ServiceSettings

logger = logging.getLogger(__name__)

_SECONDS = 300
_NO_GPU = (
    "This worker finds no GPU. Check CUDA_VISIBLE_DEVICES and, in a container, that NVIDIA's runtime "
    "is used and that libcuda.so.1 is on the library path."
)


def describe_worker(settings: ServiceSettings) -> Worker:
    with Child("The search for backends") as child:
        installed, device, outdated = child.call(_find_backends, seconds=_SECONDS)
    if device is None:
        _explain_missing_gpu(settings, {backend.name for backend in installed if backend.needs_gpu}, outdated)
    found = [backend for backend in installed if device or not backend.needs_gpu]
    names = [backend.name for backend in found]
    for name in settings.worker_backends:
        if name not in names:
            raise InputError(
                f"SEAMLINE_WORKER_BACKENDS: '{name}' cannot run here: it is unknown, or its library is not "
                f"installed. {choices(name, names)}"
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


def _explain_missing_gpu(settings: ServiceSettings, needing_one: set[str], outdated: str | None) -> None:
    cause = outdated or _NO_GPU
    if settings.require_gpu:
        raise InputError(f"{cause} To work without a GPU, set SEAMLINE_REQUIRE_GPU=false.")
    if asked := needing_one.intersection(settings.worker_backends):
        raise InputError(f"SEAMLINE_WORKER_BACKENDS: '{min(asked)}' needs a GPU. {cause}")
    if outdated or needing_one or os.environ.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1"):
        lost = "".join(f" It does not offer '{name}'." for name in sorted(needing_one))
        logger.warning("%s The worker runs on the CPU alone, and executes no engine.%s", cause, lost)


def _find_backends() -> tuple[tuple[WorkerBackend, ...], Device | None, str | None]:
    from seamline.backends.registry import available
    from seamline.nvidia.device import find_device, outdated_driver

    installed = tuple(
        WorkerBackend(
            name=backend.name,
            version=found,
            needs_gpu=backend.needs_gpu,
            makes_engines=backend.makes_engines,
            executes_engines=backend.executes_engines,
        )
        for backend in available().values()
        if (found := backend.version()) is not None
    )
    return installed, find_device(), outdated_driver()
