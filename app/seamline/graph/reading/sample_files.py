"""The files of a dataset, and which of them hold samples. Imports neither NumPy nor ONNX."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from seamline.archives.members import DECOMPRESSORS, MAX_LAYERS, Admission, is_system_file, listed
from seamline.errors import InvalidDatasetError
from seamline.graph.reading import sniff

HOW = (
    "Give an .npz per sample (numpy.savez(path, **feeds)), a folder per sample with INPUT.npy or "
    "input_K.pb files, or the JSON of Polygraphy's --save-inputs."
)

_CHUNK = 1 << 20
_SAMPLE = re.compile(r".*\.(npz|npy|json)|input_[0-9]{1,9}\.pb", re.IGNORECASE)
# What is kept beside samples and cannot be one: expected outputs, the model, and words about them.
_COMPANION = re.compile(
    r"output_[0-9]+\.pb|.*\.(onnx([._]data)?|md)|(readme|licen[cs]e|notice)(\.txt|\.rst)?", re.IGNORECASE
)


@dataclass(frozen=True)
class Member:
    size: int
    open: Callable[[], IO[bytes]]


def sample_names(names: Collection[str]) -> list[str]:
    """Those that hold samples. A file that might be meant as one, and cannot be read as one, is refused."""
    wanted = [name for name in names if not _is_companion(name)]
    others = sorted(name for name in wanted if not _SAMPLE.fullmatch(name.rpartition("/")[2]))
    if len(others) == len(wanted) and (other := sniff.other_archive(others)):
        raise not_a_dataset(other.name)
    if others:
        raise InvalidDatasetError(
            f"The dataset holds {listed(others)}, which cannot be read as samples. "
            f"Leave out what is no sample. {HOW}"
        )
    if not wanted:
        raise no_sample(names)
    return wanted


def no_sample(names: Collection[str]) -> InvalidDatasetError:
    holds = f"has no inputs, only {listed(sorted(names))}" if names else "is empty"
    return InvalidDatasetError(f"The dataset {holds}. {HOW}")


def not_a_dataset(words: str) -> InvalidDatasetError:
    return InvalidDatasetError(f"The file is not a dataset: it is {words}. {HOW}")


def _is_companion(name: str) -> bool:
    return _COMPANION.fullmatch(name.rpartition("/")[2]) is not None


def folder_files(folder: Path, admission: Admission) -> dict[str, Path]:
    """By the names that they would have in an archive. No link is followed."""

    def refuse(error: OSError) -> None:
        raise InvalidDatasetError(f"{error.filename} cannot be read: {error.strerror}.")

    found: dict[str, Path] = {}
    for parent, folders, files in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not is_system_file(name))
        admission.count(len(folders) + len(files))
        for path in (Path(parent, name) for name in (*folders, *sorted(files)) if not is_system_file(name)):
            given = path.relative_to(folder).as_posix()
            if path.is_dir() and not path.is_symlink():
                continue
            if not _is_companion(given) and (path.is_symlink() or not path.is_file()):
                raise InvalidDatasetError(
                    f"In the dataset, {listed([given])} is a link or a device, which is never read. "
                    "Copy the files themselves (cp -rL)."
                )
            if name := admission.admit(given, found, folder=False, plain=True):
                found[name] = path
    return found


def folder_members(folder: Path, admission: Admission) -> dict[str, Member]:
    members = {
        name: Member(path.lstat().st_size, cast(Callable[[], IO[bytes]], functools.partial(path.open, "rb")))
        for name, path in folder_files(folder, admission).items()
    }
    admission.spend(sum(member.size for member in members.values()))
    return members


def zip_members(archive: zipfile.ZipFile, admission: Admission) -> dict[str, Member]:
    return {
        name: Member(info.file_size, functools.partial(archive.open, info))
        for name, info in admission.zip_members(archive).items()
    }


def tar_members(archive: tarfile.TarFile, admission: Admission) -> dict[str, Member]:
    return {
        name: Member(info.size, cast(Callable[[], IO[bytes]], functools.partial(archive.extractfile, info)))
        for name, info in admission.tar_members(archive).items()
    }


@contextlib.contextmanager
def decompressed(
    path: Path, new_admission: Callable[[], Admission]
) -> Iterator[tuple[IO[bytes], sniff.Container | None]]:
    """A zip, a tar or JSON without its compression. Copies are nameless, so a kill leaves none behind."""
    with contextlib.ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        kind = _kind(file)
        for _ in range(MAX_LAYERS):
            if kind is None or kind not in DECOMPRESSORS:
                break
            admission = new_admission()
            with DECOMPRESSORS[kind](file) as source:
                kind = _kind(source)
                file = stack.enter_context(tempfile.TemporaryFile())
                while chunk := source.read(_CHUNK):
                    admission.spend(len(chunk))
                    file.write(chunk)
            file.seek(0)
        if kind in DECOMPRESSORS:
            raise InvalidDatasetError("The file is compressed several times over. Compress it once.")
        yield file, kind


def _kind(file: IO[bytes]) -> sniff.Container | None:
    head = file.read(sniff.HEAD_BYTES)
    file.seek(0)
    kind = sniff.container(head)
    if kind is None and not sniff.may_be_json(head):
        other = sniff.other_format(head)
        raise not_a_dataset(other.name if other else "of an unknown kind")
    return kind
