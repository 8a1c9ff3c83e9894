"""Walking the samples of a dataset, whichever way it is kept."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np

from seamline.archives import npz
from seamline.archives.members import Admission, check_upload_size, damage_as, listed
from seamline.errors import InvalidDatasetError, LimitError
from seamline.graph.reading import polygraphy, sample_files, tensor_file
from seamline.graph.reading.sample_files import HOW, Member
from seamline.graph.sample_check import SINGLE_SAMPLE
from seamline.schema.config import PipelineConfig

T = TypeVar("T")
Array = npz.StoredArray | np.ndarray

_CHUNK = 1 << 20
# Protobuf's own limit. JSON shares it, since both are parsed in one piece.
_MAX_PARSED_BYTES = 2**31 - 1


class Walk(Generic[T]):
    """What `visit` makes of each array, by sample and by name. Samples are in natural order.

    `accepted` names the samples that were found when the dataset was stored. If each is a file, no other
    file is read, so a job uses the samples that it was checked against.
    """

    def __init__(
        self, path: Path, config: PipelineConfig, visit: Callable[[Array], T], accepted: Collection[str] = ()
    ) -> None:
        self.samples: dict[str, dict[str, T]] = {}
        self.unused: list[str] = []
        self._config, self._visit, self._accepted = config, visit, set(accepted)
        self._admission = Admission(config, InvalidDatasetError)
        with damage_as(InvalidDatasetError, "The dataset"):
            if path.is_dir():
                self._read_members(sample_files.folder_members(path, self._admission))
            else:
                self._read_file(path)
        if not self.samples:
            raise sample_files.no_sample(self.unused)
        self.samples = {name: self.samples[name] for name in sorted(self.samples, key=_natural)}
        self.unused = [_printable(name) for name in self.unused]

    def _read_file(self, path: Path) -> None:
        if not path.is_file() or not os.access(path, os.R_OK):
            raise InvalidDatasetError(f"'{path.name}' is not a readable file or a folder. {HOW}")
        check_upload_size(path.stat().st_size, self._config)
        new_admission = functools.partial(Admission, self._config, InvalidDatasetError)
        with sample_files.decompressed(path, new_admission) as (file, kind):
            if kind == "tar":
                with tarfile.open(fileobj=file, mode="r:") as tar:
                    self._read_members(sample_files.tar_members(tar, self._admission))
            elif kind == "zip":
                with zipfile.ZipFile(file) as archive:
                    if npz.is_npz(archive):
                        self._read_npz(archive, SINGLE_SAMPLE)
                    else:
                        self._read_members(sample_files.zip_members(archive, self._admission))
            else:
                self._read_json(Member(os.fstat(file.fileno()).st_size, lambda: file), SINGLE_SAMPLE)
                if self.unused:
                    raise sample_files.not_a_dataset("Polygraphy's outputs (--save-outputs)")

    def _read_members(self, members: Mapping[str, Member]) -> None:
        known = self._accepted and self._accepted <= members.keys()
        names = sorted(self._accepted) if known else sample_files.sample_names(members)
        self.unused = sorted(members.keys() - names, key=_natural)
        for name in names:
            member, what = members[name], f"The file {listed([name])}"
            folder, _, leaf = name.rpartition("/")
            stem, _, suffix = leaf.rpartition(".")
            with damage_as(InvalidDatasetError, what):
                match suffix.lower():
                    case "npz":
                        with _seekable(member) as archive:
                            self._read_npz(archive, name)
                    case "npy":
                        with member.open() as file:
                            self._add(folder or SINGLE_SAMPLE, stem, npz.read_header(file, member.size, what))
                    case "pb":
                        given, array = tensor_file.read(_whole(member, what), what)
                        self._add(folder or SINGLE_SAMPLE, given or leaf.lower(), array)
                    case _:
                        self._read_json(member, name)

    def _read_npz(self, archive: zipfile.ZipFile, sample: str) -> None:
        Admission(self._config, InvalidDatasetError).count(len(archive.infolist()))
        if not (members := npz.members(archive)):
            raise InvalidDatasetError(f"The sample {listed([sample])} is empty. {HOW}")
        self._admission.spend(sum(info.file_size for info in members))
        npz.read_each(archive, sample, functools.partial(self._add, sample))

    def _read_json(self, member: Member, name: str) -> None:
        what = "The file" if name == SINGLE_SAMPLE else f"The file {listed([name])}"
        iterations = polygraphy.iterations(_whole(member, what), what)
        if iterations is None:
            self.unused.append(name)
        for number, feeds in enumerate(iterations or ()):
            sample = f"{name}[{number}]" if len(iterations or ()) > 1 else name
            for key, value in feeds.items():
                with damage_as(InvalidDatasetError, npz.array_label(sample, key)):
                    self._add(sample, key, polygraphy.array(value, npz.array_label(sample, key)))

    def _add(self, sample: str, name: str, array: Array) -> None:
        if isinstance(array, npz.StoredArray) and (
            array.dtype.kind not in "biufcSU" or not array.dtype.itemsize
        ):
            raise InvalidDatasetError(
                f"{npz.array_label(sample, name)} has the type {array.dtype}, which no model takes. "
                "Save numbers or text (bfloat16 as float32)."
            )
        arrays = self.samples.setdefault(_printable(sample), {})
        if len(self.samples) > self._config.max_samples:
            raise LimitError(
                f"The dataset has more than {self._config.max_samples:,} samples. "
                "A few are enough; the service's operator can raise SEAMLINE_MAX_SAMPLES."
            )
        if _printable(name) in arrays:
            raise InvalidDatasetError(f"{npz.array_label(sample, name)} is given twice. Keep one.")
        if len(arrays) >= self._config.max_archive_members:
            raise LimitError(
                f"The sample {listed([sample])} has more than {len(arrays):,} arrays. "
                "The service's operator can raise SEAMLINE_MAX_ARCHIVE_MEMBERS."
            )
        arrays[_printable(name)] = self._visit(array)


@contextlib.contextmanager
def _seekable(member: Member) -> Iterator[zipfile.ZipFile]:
    with tempfile.SpooledTemporaryFile(16 * _CHUNK) as copy:
        with member.open() as source:
            shutil.copyfileobj(source, copy, _CHUNK)
        with zipfile.ZipFile(copy) as archive:
            yield archive


def _whole(member: Member, what: str) -> bytes:
    if member.size > _MAX_PARSED_BYTES:
        raise LimitError(f"{what} has {member.size:,} bytes, and the limit is 2 GiB. Save it as .npz files.")
    with member.open() as file:
        return file.read()


def _printable(name: str) -> str:
    """A file's name need not be Unicode, and a description is JSON."""
    return name.encode(errors="backslashreplace").decode()


def _natural(name: str) -> tuple[list[str], str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)], name
