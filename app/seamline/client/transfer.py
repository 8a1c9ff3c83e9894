"""Uploads and downloads that go on where they broke off, and are checked against their hashes."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Literal, TypeVar

import httpx

from seamline.atomic import atomic_write
from seamline.client.connection import Connection, PassingFaultError, Retries, segment
from seamline.client.payload import Payload
from seamline.errors import (
    ConflictError,
    DiskFullError,
    InputError,
    NotFoundError,
    SeamlineError,
    choices,
    is_disk_full,
)
from seamline.export.archive import sha256_of
from seamline.schema.api import SourceKind, Upload
from seamline.schema.job import Artifact

T = TypeVar("T")

# What a server that dies in mid-upload can lose.
_PART_BYTES = 32 * 2**20
# Before it answers, the server joins the parts and inspects the whole.
_COMPLETION_TIMEOUT = httpx.Timeout(60, connect=10, read=1800)


@dataclass(frozen=True)
class Transfer:
    """How far one file has come."""

    direction: Literal["upload", "download"]
    name: str
    done: int
    size: int
    skipped: bool = False
    """The other side already had all of it."""


OnTransfer = Callable[[Transfer], None]


def upload(
    connection: Connection, kind: SourceKind, document: type[T], payload: Payload, tell: OnTransfer
) -> T:
    name, size = os.fsencode(payload.name).decode(errors="replace"), payload.size
    request = {"kind": kind, "name": name, "size": size, "sha256": payload.sha256()}

    def part(start: int) -> Iterator[bytes]:
        done = start
        for chunk in payload.chunks(start, start + _PART_BYTES):
            yield chunk
            done += len(chunk)
            tell(Transfer("upload", name, done, size))

    retries, furthest = Retries(connection), -1
    while True:
        with retries, _shared():
            # Only the server knows how much of a broken-off part it kept.
            state = connection.call_once(Upload, "POST", "/v1/uploads", json=request)
            if furthest < 0 and state.received >= size:
                tell(Transfer("upload", name, size, size, skipped=True))
            path = f"/v1/uploads/{segment(state.id)}"
            while True:
                if state.received > furthest:
                    furthest = state.received
                    retries.reset()
                if state.received >= size:
                    return connection.call_once(
                        document, "POST", f"{path}/complete", timeout=_COMPLETION_TIMEOUT
                    )
                at = state.received
                headers = {
                    "Content-Length": str(min(_PART_BYTES, size - at)),
                    "Content-Type": "application/octet-stream",
                }
                state = connection.call_once(
                    Upload, "PATCH", path, params={"offset": at}, content=part(at), headers=headers
                )


@contextlib.contextmanager
def _shared() -> Iterator[None]:
    """All who send one file share one upload, which vanishes when the first of them completes it."""
    try:
        yield
    except (NotFoundError, ConflictError) as error:
        raise PassingFaultError(error.detail) from None


def download_all(
    connection: Connection,
    owner_path: str,
    artifacts: Sequence[Artifact],
    names: Iterable[str] | None,
    folder: Path,
    tell: OnTransfer,
) -> list[Path]:
    """Those of a job or a release: all, or the named ones."""
    listed = {artifact.name: artifact for artifact in artifacts}
    wanted = list(listed if names is None else names)
    for name in wanted:
        if name not in listed:
            raise InputError(f"There is no artifact '{name}'. {choices(name, listed)}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The folder {folder} cannot be made: {error.strerror}. Choose another.") from None
    return [download(connection, owner_path, listed[name], folder, tell) for name in wanted]


def download(
    connection: Connection, owner_path: str, artifact: Artifact, folder: Path, tell: OnTransfer
) -> Path:
    """The file appears under its name only when it is whole and its hash is right."""
    if not re.fullmatch(r"[^./\\:\x00-\x1f][^/\\:\x00-\x1f]*", artifact.name):
        raise SeamlineError(f"The server names an artifact {artifact.name!r}, which is no plain file name.")
    target = folder / artifact.name
    with writing(target):
        if target.is_file() and _matches(target, artifact):
            tell(Transfer("download", artifact.name, artifact.size, artifact.size, skipped=True))
            return target
        with atomic_write(target) as file:
            _fetch(connection, f"{owner_path}/artifacts/{segment(artifact.name)}", artifact, file, tell)
            file.flush()
            if not _matches(Path(file.name), artifact):
                raise SeamlineError(
                    f"{artifact.name} arrived with another SHA-256 than the server lists, and was not kept. "
                    "Download it again; if that fails too, a proxy or the blob store damages it."
                )
        return target


@contextlib.contextmanager
def writing(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = DiskFullError if is_disk_full(error) else InputError
        raise kind(f"{target} cannot be written: {error.strerror}.") from None


def _fetch(connection: Connection, path: str, artifact: Artifact, file: BinaryIO, tell: OnTransfer) -> None:
    retries, furthest = Retries(connection), 0
    while file.tell() < artifact.size:
        headers = {"Accept-Encoding": "identity"} | (
            {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
        )
        with retries, connection.stream("GET", path, headers=headers) as response:
            if response.status_code != httpx.codes.PARTIAL_CONTENT:
                file.seek(0)
                file.truncate()
            for chunk in response.iter_bytes():
                file.write(chunk)
                tell(Transfer("download", artifact.name, file.tell(), artifact.size))
                if file.tell() > furthest:
                    furthest = file.tell()
                    retries.reset()
            if file.tell() < artifact.size:
                raise PassingFaultError(f"{artifact.name} ended early")


def _matches(path: Path, artifact: Artifact) -> bool:
    return path.stat().st_size == artifact.size and sha256_of(path) == artifact.sha256
