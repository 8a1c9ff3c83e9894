"""Weights that stay in their file until someone reads them."""

from __future__ import annotations

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
import onnx_ir as ir

_CHUNK = 2 << 20


class WeightFile:
    """Mapped only while an array points into it, so a file per tensor uses up no descriptors."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._mapping: weakref.ref[mmap.mmap] | None = None

    def open(self) -> BinaryIO:
        return self._path.open("rb", buffering=0)

    def view(self, offset: int, size: int) -> memoryview:
        if size == 0:
            return memoryview(b"")
        mapping = self._mapping() if self._mapping else None
        if mapping is None or len(mapping) < offset + size:
            with self.open() as file:
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._mapping = weakref.ref(mapping)
        return memoryview(mapping)[offset : offset + size]


class SpillFile(WeightFile):
    """A nameless temporary file for computed weights. It goes when the last tensor in it does."""

    def __init__(self) -> None:
        super().__init__(Path())
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed by the finaliser)
        weakref.finalize(self, self._file.close)

    def open(self) -> BinaryIO:
        return os.fdopen(os.dup(self._file.fileno()), "rb", buffering=0)

    def keep(self, array: np.ndarray) -> MappedTensor:
        offset = self._file.seek(-self._file.tell() % 64, os.SEEK_END)
        self._file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        self._file.flush()
        dtype = ir.DataType.from_numpy(array.dtype)
        return MappedTensor(ByteRange(self, offset, array.nbytes), dtype, array.shape)


@dataclass(frozen=True)
class ByteRange:
    """A run of bytes in a file."""

    file: WeightFile
    offset: int
    size: int

    @classmethod
    def of(cls, path: Path) -> ByteRange:
        return cls(WeightFile(path), 0, path.stat().st_size)

    def part(self, offset: int, size: int) -> ByteRange:
        return ByteRange(self.file, self.offset + offset, size)

    def view(self) -> memoryview:
        return self.file.view(self.offset, self.size)

    def head(self, size: int) -> bytes:
        return b"".join(self.part(0, min(size, self.size)).chunks())

    def chunks(self) -> Iterator[bytes]:
        """Read rather than mapped, so that copying a model leaves none of it resident."""
        position, end = self.offset, self.offset + self.size
        with self.file.open() as file:
            while position < end:
                chunk = os.pread(file.fileno(), min(_CHUNK, end - position), position)
                if not chunk:
                    raise OSError("A weight file became shorter while it was in use.")
                position += len(chunk)
                yield chunk


class MappedTensor(ir.LazyTensor):
    """Unlike `ir.ExternalTensor` it names no path, so a model that holds it is valid in any folder."""

    def __init__(self, span: ByteRange, dtype: ir.DataType, dims: Sequence[int], name: str = "") -> None:
        def read() -> ir.TensorProtocol:
            if dtype.bitwidth < 8:
                packed = onnx.TensorProto(data_type=int(dtype), dims=dims, raw_data=bytes(span.view()))
                return ir.serde.deserialize_tensor(packed)
            return ir.Tensor(np.frombuffer(span.view(), dtype.numpy()).reshape(dims), dtype)

        super().__init__(read, dtype, ir.Shape(dims, frozen=True), name=name)
        self.span = span

    def tobytes(self) -> bytes:
        return self.span.head(self.span.size)

    def tofile(self, file: Any) -> None:
        for chunk in self.span.chunks():
            file.write(chunk)


def data_of(tensor: ir.TensorProtocol) -> Iterable[bytes]:
    """Its raw data, of which a mapped tensor holds only one chunk in memory at a time."""
    return tensor.span.chunks() if isinstance(tensor, MappedTensor) else (tensor.tobytes(),)
