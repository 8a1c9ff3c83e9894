"""NumPy's .npy and .npz files. Nothing is ever unpickled."""

from __future__ import annotations

import math
import struct
import tokenize
import warnings
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

import numpy as np

from seamline.archives.members import damage_as, is_system_file, listed, relative_name
from seamline.errors import InvalidDatasetError

_CHUNK = 1 << 20
_MAX_ELEMENTS = 2**56
_LOCAL_HEADER = struct.Struct("<26xHH")
_ZIP64_FIELD = b"\x01\x00"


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


def is_npz(archive: zipfile.ZipFile) -> bool:
    """Whether a zip's members are named for tensors, like `/encoder/x:0`, and are not paths.

    `numpy.savez` writes zip64 whatever the size. Another writer's names are taken for paths where they can
    be, and `sample_check.by_input` joins them again for a model that has such inputs.
    """
    infos = [info for info in archive.infolist() if not is_system_file(info.filename)]
    if not infos or not all(info.filename.endswith(".npy") for info in infos):
        return False
    by_numpy = all(_is_zip64(archive, info) for info in infos)
    return by_numpy or any(relative_name(info.filename) is None for info in infos)


def _is_zip64(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bool:
    """Older Pythons, such as 3.11.2, show it only by a field in the header before the member's data."""
    if info.extract_version == zipfile.ZIP64_VERSION:
        return True
    if archive.fp is None or not 0 <= info.header_offset < archive.start_dir:
        return False
    archive.fp.seek(info.header_offset)
    name_bytes, extra_bytes = _LOCAL_HEADER.unpack(archive.fp.read(_LOCAL_HEADER.size))
    return bool(archive.fp.read(name_bytes + extra_bytes).startswith(_ZIP64_FIELD, name_bytes))


def read_each(archive: zipfile.ZipFile, sample: str, visit: Callable[[str, StoredArray], None]) -> None:
    """Calls `visit` with each array and its name."""
    infos = members(archive)
    if others := [info.filename for info in infos if not info.filename.endswith(".npy")]:
        raise InvalidDatasetError(
            f"The sample {listed([sample])} holds {listed(others)}, and not only arrays. Use numpy.savez."
        )
    if any(info.flag_bits & 0x41 for info in infos):
        raise InvalidDatasetError(f"The sample {listed([sample])} is encrypted. Save it without a password.")
    for info in infos:
        name = info.filename.removesuffix(".npy")
        owner = array_label(sample, name)
        with damage_as(InvalidDatasetError, owner), archive.open(info) as file:
            visit(name, read_header(file, info.file_size, owner))


def members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return [info for info in archive.infolist() if not (info.is_dir() or is_system_file(info.filename))]


def array_label(sample: str, name: str) -> str:
    return f"In the sample {listed([sample])}, the array {listed([name])}"


def read_header(file: IO[bytes], size: int, owner: str) -> StoredArray:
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
    if len(shape) > 64 or min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise ValueError("its shape is impossible")
    if math.prod(shape) * dtype.itemsize != size - file.tell():
        raise ValueError(f"its data does not fill the shape {list(shape)}")
    return StoredArray(dtype, tuple(map(int, shape)), fortran_order, file)
