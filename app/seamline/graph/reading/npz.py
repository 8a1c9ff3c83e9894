"""Walking the arrays of a dataset: one .npz, or a zip of them. Nothing is ever unpickled."""

from __future__ import annotations

import math
import re
import shutil
import tempfile
import tokenize
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

import numpy as np

from seamline.errors import InvalidDatasetError, LimitError
from seamline.graph.reading import sniff
from seamline.graph.reading.members import Admission, check_upload_size, damage_as, is_litter, listed
from seamline.schema.config import PipelineConfig

T = TypeVar("T")

_SINGLE_SAMPLE = "sample"
_CHUNK = 1 << 20
_MAX_ELEMENTS = 2**56
_HOW = "Save each sample with numpy.savez(path, **feeds), and send one .npz or a zip of them."


@dataclass(frozen=True)
class StoredArray:
    """An array whose header has been checked. Its data can be consumed once."""

    dtype: np.dtype
    shape: tuple[int, ...]
    fortran_order: bool
    file: IO[bytes]

    def skip(self) -> None:
        """Reading to the end checks the member's checksum."""
        left = math.prod(self.shape) * self.dtype.itemsize
        while chunk := self.file.read(_CHUNK):
            left -= len(chunk)
        if left:
            raise EOFError("an array ends early")

    def read(self) -> np.ndarray:
        data = bytearray()
        while chunk := self.file.read(_CHUNK):
            data += chunk
        array = np.frombuffer(data, self.dtype).reshape(self.shape, order="F" if self.fortran_order else "C")
        return array.astype(self.dtype.newbyteorder("="), order="C", copy=False)


def walk(path: Path, config: PipelineConfig, visit: Callable[[StoredArray], T]) -> dict[str, dict[str, T]]:
    """What `visit` makes of each array, by sample and by name. Samples are in natural order."""
    _require_zip(path, config)
    admission = Admission(config, InvalidDatasetError)
    with damage_as(InvalidDatasetError, "The dataset"), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if not any(name.lower().endswith(".npz") for name in names):
            return {_SINGLE_SAMPLE: _arrays(archive, _SINGLE_SAMPLE, admission, config, visit)}
        members = admission.zip_members(archive)
        names = sorted((name for name in members if name.lower().endswith(".npz")), key=_natural)
        if not names:
            raise InvalidDatasetError(f"The archive has no sample. {_HOW}")
        if len(names) > config.max_samples:
            raise LimitError(
                f"The dataset has {len(names):,} samples, and the limit is {config.max_samples:,}. "
                "A few are enough; the service's operator can raise SEAMLINE_MAX_SAMPLES."
            )
        samples = {}
        for name in names:
            with tempfile.SpooledTemporaryFile(16 * _CHUNK) as copy:
                with archive.open(members[name]) as source:
                    shutil.copyfileobj(source, copy, _CHUNK)
                with (
                    damage_as(InvalidDatasetError, f"The sample {listed([name])}"),
                    zipfile.ZipFile(copy) as one,
                ):
                    samples[name] = _arrays(one, name, admission, config, visit)
        return samples


def _require_zip(path: Path, config: PipelineConfig) -> None:
    if not path.is_file():
        raise InvalidDatasetError(f"'{path.name}' is not a file. {_HOW}")
    check_upload_size(path.stat().st_size, config)
    with damage_as(InvalidDatasetError, "The dataset"), path.open("rb") as file:
        head = file.read(sniff.HEAD_BYTES)
    kind = sniff.container(head)
    if kind != "zip":
        words = f"a {kind} file" if kind else (sniff.stranger(head) or "of an unknown kind").split(". ")[0]
        raise InvalidDatasetError(f"The file is not a dataset: it is {words}. {_HOW}")


def _natural(name: str) -> tuple[list[str], str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)], name


def _arrays(
    archive: zipfile.ZipFile,
    sample: str,
    admission: Admission,
    config: PipelineConfig,
    visit: Callable[[StoredArray], T],
) -> dict[str, T]:
    """A member's name here is a tensor's, like `/encoder/x:0`, and not a path."""
    Admission(config, InvalidDatasetError).count(len(archive.infolist()))
    members = [
        info for info in archive.infolist() if not (info.filename.endswith("/") or is_litter(info.filename))
    ]
    others = [info.filename for info in members if not info.filename.endswith(".npy")]
    if words := sniff.strange_archive(others):
        raise InvalidDatasetError(f"The file is not a dataset: it is {words.split('. ')[0]}. {_HOW}")
    if others or not members:
        holds = f"holds {listed(others)}, and not only arrays" if others else "is empty"
        raise InvalidDatasetError(f"The sample {listed([sample])} {holds}. {_HOW}")
    admission.spend(sum(info.file_size for info in members))
    arrays = {}
    for info in members:
        name = info.filename.removesuffix(".npy")
        owner = f"In the sample {listed([sample])}, the array {listed([name])}"
        if name in arrays or info.flag_bits & 0x41:
            raise InvalidDatasetError(f"{owner} is encrypted or given twice. {_HOW}")
        with damage_as(InvalidDatasetError, owner), archive.open(info) as file:
            arrays[name] = visit(_header(file, info.file_size, owner))
    return arrays


def _header(file: IO[bytes], size: int, owner: str) -> StoredArray:
    version = np.lib.format.read_magic(file)
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, fortran_order, dtype = read(file)
    except (SyntaxError, TypeError, tokenize.TokenError):
        raise ValueError("its header cannot be parsed") from None
    if dtype.hasobject:
        raise InvalidDatasetError(
            f"{owner} holds pickled Python objects, which are never loaded. Save it with a plain type: "
            "numbers, or numpy.array(texts, dtype=str) for text."
        )
    if dtype.kind not in "biufcSU" or not dtype.itemsize:
        raise InvalidDatasetError(
            f"{owner} has the type {dtype}, which no model takes. Save numbers or text (bfloat16 as float32)."
        )
    if len(shape) > 64 or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise ValueError("its shape is impossible")
    if math.prod(shape) * dtype.itemsize != size - file.tell():
        raise ValueError(f"its data does not fill the shape {list(shape)}")
    return StoredArray(dtype, tuple(map(int, shape)), fortran_order, file)
