"""What one API process holds, and what one request is handed."""

from __future__ import annotations

import contextlib
import functools
import logging
import shutil
import tempfile
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from anyio import CancelScope, CapacityLimiter, to_thread
from fastapi import Depends, Request

from seamline.api.access import Access
from seamline.api.logs import REQUEST_ID
from seamline.api.metrics import Metrics
from seamline.api.rates import RateLimiter
from seamline.api.settings import ApiSettings
from seamline.errors import DiskFullError, UnavailableError
from seamline.releases.change import Origin
from seamline.schema.access import Caller
from seamline.store import Store
from seamline.store.objects import translated

logger = logging.getLogger("seamline.audit")

_TRANSFER_THREADS = 32


class Service:
    def __init__(self, settings: ApiSettings, store: Store) -> None:
        self.settings = settings
        self.store = store
        self.access = Access(settings, store.keys)
        self.rates = RateLimiter(settings.max_requests_per_minute)
        self.metrics = Metrics(store)
        self.stopping = threading.Event()
        # Slow work has threads of its own, so that it cannot take those of quick requests.
        self.inspections = CapacityLimiter(settings.max_inspections)
        self.transfers = CapacityLimiter(_TRANSFER_THREADS)

    @functools.cached_property
    def link_secret(self) -> str:
        return self.store.keys.signing_secret("links")

    @contextlib.asynccontextmanager
    async def scratch_file(self) -> AsyncIterator[Path]:
        with translated():
            folder = Path(tempfile.mkdtemp(prefix="upload-", dir=self.settings.scratch_dir))
        try:
            yield folder / "upload"
        finally:
            with CancelScope(shield=True):
                await to_thread.run_sync(functools.partial(shutil.rmtree, folder, ignore_errors=True))


@dataclass(frozen=True)
class Call:
    service: Service
    caller: Caller

    @property
    def store(self) -> Store:
        return self.service.store

    @property
    def project(self) -> str:
        return self.caller.project

    def origin(self, idempotency_key: str | None) -> Origin:
        return Origin(self.project, self.caller.actor, REQUEST_ID.get(), idempotency_key)

    def audit(self, action: str, target: str) -> None:
        """The deed is done, so an outage must not make it look failed. The log has it in any case."""
        about = self.log(action, target)
        try:
            self.store.audit.record(self.project, self.caller.actor, action, target, REQUEST_ID.get())
        except (UnavailableError, DiskFullError) as error:
            logger.error("Not recorded in the database: %s", error.detail, extra=about)

    def log(self, action: str, target: str) -> dict[str, str]:
        """The log's line for an audit entry. Returns its fields."""
        about = {"project": self.project, "actor": self.caller.actor, "action": action, "target": target}
        logger.info("%s %s", action, target, extra=about)
        return about


async def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _call_of(request: Request) -> Call:
    return Call(await service_of(request), request.state.caller)


TheService = Annotated[Service, Depends(service_of)]
TheCall = Annotated[Call, Depends(_call_of)]
