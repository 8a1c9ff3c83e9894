"""Zip files whose bytes depend on their contents alone."""

from __future__ import annotations

import hashlib
import shutil
import stat
import zipfile
from collections.abc import Iterable
from pathlib import Path

_CHUNK_BYTES = 2**20
_UNIX = 3


def write_archive(path: Path, members: Iterable[tuple[str, Path | bytes]]) -> None:
    """Members are stored, not deflated: weights barely shrink, and a reader can seek in them."""
    try:
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in members:
                _add(archive, name, content)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def sha256_of(content: Path | bytes) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _add(archive: zipfile.ZipFile, name: str, content: Path | bytes) -> None:
    entry = zipfile.ZipInfo(name)
    entry.create_system = _UNIX
    entry.external_attr = (stat.S_IFREG | 0o644) << 16
    if isinstance(content, bytes):
        archive.writestr(entry, content)
        return
    # Knowing the size, zipfile turns to zip64 where it must.
    entry.file_size = content.stat().st_size
    with content.open("rb") as source, archive.open(entry, "w") as member:
        shutil.copyfileobj(source, member, _CHUNK_BYTES)
