"""Rules for the names and sizes of archive members, which models and datasets share."""

from __future__ import annotations

import bz2
import contextlib
import gzip
import lzma
import posixpath
import re
import stat
import struct
import tarfile
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from seamline.errors import DiskFullError, InputError, LimitError, is_disk_full
from seamline.schema.config import PipelineConfig

DECOMPRESSORS: dict[str, Callable[[Any], Any]] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
MAX_LAYERS = 2  # A .tar.gz that a web server compressed once more.

_NAMES_SHOWN = 10
_SYSTEM_FILES = {"__MACOSX", ".DS_Store", "Thumbs.db", "desktop.ini", ".ipynb_checkpoints"}
_SYSTEM_FILES |= {".git", ".gitattributes", ".gitignore", ".gitkeep"}
# What the standard library's readers raise for bad bytes.
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    struct.error,
    EOFError,
    OSError,
    ValueError,
    OverflowError,
    IndexError,
    RecursionError,
    MemoryError,
)


def listed(names: Iterable[str]) -> str:
    every = list(names)
    more = f" and {len(every) - _NAMES_SHOWN} more" if len(every) > _NAMES_SHOWN else ""
    return ", ".join(repr(name[:200]) for name in every[:_NAMES_SHOWN]) + more


def relative_name(name: str) -> str | None:
    """A path in one spelling, or None if it is absolute or climbs out."""
    name = name.replace("\\", "/")
    if name.startswith("/") or re.match(r"[A-Za-z]:/", name) or "\0" in name:
        return None
    name = posixpath.normpath(name)
    return None if name.partition("/")[0] == ".." else name


def is_system_file(name: str) -> bool:
    parts = name.split("/")
    return parts[-1].startswith("._") or not _SYSTEM_FILES.isdisjoint(parts)


@contextlib.contextmanager
def damage_as(refusal: type[InputError], what: str) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise refusal(f"{what} cannot be unpacked: {error}. Pack it again with plain deflate.") from None
    except _DAMAGE as error:
        if is_disk_full(error):
            raise DiskFullError(f"The disk filled up while unpacking. Free some space: {error}") from None
        raise refusal(f"{what} is cut off or damaged ({str(error)[:200]}). Make or send it again.") from None


def check_upload_size(size: int, config: PipelineConfig) -> None:
    if size > config.max_upload_bytes:
        raise LimitError(
            f"The file has {size:,} bytes, and the limit is {config.max_upload_bytes:,}. "
            "The service's operator can raise SEAMLINE_MAX_UPLOAD_BYTES."
        )


class Admission:
    """Vets the members of one upload, nested archives included, before any is read."""

    def __init__(self, config: PipelineConfig, refusal: type[InputError]) -> None:
        self._config = config
        self._refusal = refusal
        self._members = 0
        self._bytes = 0

    def spend(self, size: int) -> None:
        self._bytes += size
        if self._bytes > self._config.max_unpacked_bytes:
            raise LimitError(
                f"The file unpacks to more than {self._config.max_unpacked_bytes:,} bytes. Leave out what "
                "is not needed, or have the service's operator raise SEAMLINE_MAX_UNPACKED_BYTES."
            )

    def count(self, members: int = 1) -> None:
        self._members += members
        if self._members > self._config.max_archive_members:
            raise LimitError(
                f"The archive has more than {self._config.max_archive_members:,} members. Leave out what "
                "is not needed, or have the service's operator raise SEAMLINE_MAX_ARCHIVE_MEMBERS."
            )

    def admit(self, given: str, seen: Iterable[str], *, folder: bool, plain: bool) -> str | None:
        """The member's clean name, or None for one to skip."""
        name = relative_name(given)
        if name is None:
            raise self._refusal(
                f"The archive member {listed([given])} is absolute or climbs out of the archive. "
                "Pack the files with relative paths."
            )
        if folder or given.endswith("\\") or is_system_file(name):
            return None
        if not plain:
            raise self._refusal(
                f"The archive member {listed([given])} is a link or a device. Pack the files themselves "
                "(tar --dereference --hard-dereference)."
            )
        name = unicodedata.normalize("NFC", name)
        if name in seen:
            raise self._refusal(f"The archive holds {listed([name])} twice. Pack it again from scratch.")
        return name

    def zip_members(self, archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
        """zipfile never yields more than a member's stated size, so the sizes can be trusted."""
        self.count(len(archive.infolist()))
        members: dict[str, zipfile.ZipInfo] = {}
        for info in archive.infolist():
            plain = stat.S_IFMT(info.external_attr >> 16) not in (stat.S_IFLNK, stat.S_IFCHR, stat.S_IFBLK)
            name = self.admit(_zip_name(info), members, folder=info.filename.endswith("/"), plain=plain)
            if name is None:
                continue
            if info.flag_bits & 0x41:
                raise self._refusal("The archive is encrypted. Pack it without a password.")
            self.spend(info.file_size)
            members[name] = info
        return members

    def tar_members(self, archive: tarfile.TarFile) -> dict[str, tarfile.TarInfo]:
        members: dict[str, tarfile.TarInfo] = {}
        for info in archive:
            self.count()
            if info.size < 0:
                raise tarfile.ReadError("a member has a negative size")
            if name := self.admit(info.name, members, folder=info.isdir(), plain=info.isfile()):
                self.spend(info.size)
                members[name] = info
        return members


def _zip_name(info: zipfile.ZipInfo) -> str:
    """macOS and Info-ZIP write UTF-8 names without saying so."""
    if not info.flag_bits & 0x800:
        with contextlib.suppress(UnicodeError):
            return info.filename.encode("cp437").decode()
    return info.filename
