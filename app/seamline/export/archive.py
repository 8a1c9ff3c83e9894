"""Zip files whose bytes depend on their contents alone."""

from __future__ import annotations

import contextlib
import hashlib
import stat
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Protocol, Self, TypeAlias

from seamline.errors import JobCancelledError

_CHUNK_BYTES = 2**20
_UNIX = 3


class Stream(Protocol):
    """Bytes that are made as they are read, and so need no file of their own."""

    @property
    def size(self) -> int: ...

    def chunks(self) -> Iterator[bytes]: ...


Content: TypeAlias = Path | bytes | Stream


class Archive:
    """Members are stored, not deflated: weights barely shrink, and a reader can seek in them.

    Leaving the `with` block before `finish` removes the file.
    """

    def __init__(self, path: Path, on_bytes: Callable[[bytes], None] | None = None) -> None:
        """`on_bytes` gets the whole file in order, each member as soon as it is complete."""
        self._path = path
        self._file = path.open("w+b")
        self._zip = zipfile.ZipFile(self._file, "w")
        self._on_bytes, self._told = on_bytes, 0
        self._is_whole = self._is_stopped = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, name: str, size: int, chunks: Iterable[bytes]) -> None:
        entry = zipfile.ZipInfo(name)
        entry.create_system = _UNIX
        entry.external_attr = (stat.S_IFREG | 0o644) << 16
        # Knowing the size, zipfile turns to zip64 where it must.
        entry.file_size = size
        with self._zip.open(entry, "w") as member:
            for chunk in chunks:
                if self._is_stopped:
                    raise JobCancelledError("The archive is no longer wanted.")
                member.write(chunk)
        self._tell_the_rest()

    def stop(self) -> None:
        """From any thread: make `add` give up."""
        self._is_stopped = True

    def finish(self) -> None:
        self._zip.close()
        self._tell_the_rest()
        self._file.close()
        self._is_whole = True

    def close(self) -> None:
        if not self._is_whole:
            # Both write, and the disk may be full.
            for part in (self._zip, self._file):
                with contextlib.suppress(OSError, ValueError):
                    part.close()
            self._path.unlink(missing_ok=True)

    def _tell_the_rest(self) -> None:
        """By reading back, since zipfile fills in a member's header after its data."""
        if self._on_bytes is not None:
            self._file.seek(self._told)
            while chunk := self._file.read(_CHUNK_BYTES):
                self._on_bytes(chunk)
            self._told = self._file.tell()


def write_archive(path: Path, members: Iterable[tuple[str, Content]]) -> None:
    with Archive(path) as archive:
        for name, content in members:
            archive.add(name, size_of(content), chunks_of(content))
        archive.finish()


def size_of(content: Content) -> int:
    if isinstance(content, Path):
        return content.stat().st_size
    return len(content) if isinstance(content, bytes) else content.size


def chunks_of(content: Content) -> Iterator[bytes]:
    if isinstance(content, Path):
        with content.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                yield chunk
    else:
        yield from (content,) if isinstance(content, bytes) else content.chunks()


def sha256_of(content: Content) -> str:
    digest = hashlib.sha256()
    for chunk in chunks_of(content):
        digest.update(chunk)
    return digest.hexdigest()
