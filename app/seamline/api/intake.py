"""From a received file to a stored model or dataset. Only a child process opens the file."""

from __future__ import annotations

from dataclasses import replace

from anyio import to_thread
from starlette.requests import Request

from seamline.api.receiving import Allowance, Received, receive_file
from seamline.api.service import Call
from seamline.errors import LimitError, QuotaError
from seamline.pipeline.entry.process import inspect_dataset, inspect_model
from seamline.schema.api import SourceKind
from seamline.schema.job import Dataset, Model

_MAX_NAME = 255


async def take_body(call: Call, kind: SourceKind, request: Request, name: str) -> Model | Dataset:
    async with call.service.scratch_file() as path:
        received = await receive_file(request, path, _allowance(call))
        return await take(call, kind, replace(received, name=name or received.name), held=False)


async def take(call: Call, kind: SourceKind, file: Received, *, held: bool) -> Model | Dataset:
    """`held`: the file's bytes already count against the quota, as an unfinished upload."""
    source = await to_thread.run_sync(known, call, kind, file.sha256, file.name)
    if source is None:
        await to_thread.run_sync(call.store.projects.check_room, call.project, 0 if held else file.size)
        source = await to_thread.run_sync(_add, call, kind, file, limiter=call.service.inspections)
    await to_thread.run_sync(call.audit, f"{kind}.upload", source.id)
    return source


def known(call: Call, kind: SourceKind, sha256: str, name: str = "") -> Model | Dataset | None:
    """Looks only within the project, so neither the answer nor its speed tells what another one has."""
    sources = call.store.models if kind == "model" else call.store.datasets
    return sources.touch(call.project, sha256, _file_name(name))


def size_allowance(call: Call) -> Allowance:
    limit = call.service.settings.max_upload_bytes
    return Allowance(limit, LimitError(f"The file is over {limit:,} bytes (SEAMLINE_MAX_UPLOAD_BYTES)."))


def _allowance(call: Call) -> Allowance:
    """A file that fits the whole quota is let in, since it may be one that the project has."""
    by_size, quota = size_allowance(call), call.service.settings.max_stored_bytes
    if quota is None or quota >= by_size.size:
        return by_size
    detail = f"The file is over the {quota:,} bytes that the project may store (SEAMLINE_MAX_STORED_BYTES)."
    return Allowance(quota, QuotaError(detail))


def _add(call: Call, kind: SourceKind, file: Received) -> Model | Dataset:
    config, name = call.service.settings.pipeline_config(), _file_name(file.name)
    if kind == "model":
        inspection = inspect_model(file.path, config)
        return call.store.models.add(call.project, file.path, inspection, name=name, sha256=file.sha256)
    description = inspect_dataset(file.path, config)
    return call.store.datasets.add(call.project, file.path, description, name=name, sha256=file.sha256)


def _file_name(given: str) -> str:
    """A label for people, never part of a path."""
    return given.replace("\\", "/").rpartition("/")[2][-_MAX_NAME:]
