"""Writing models without changing them, and without holding their weights in memory."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from seamline.errors import DiskFullError
from seamline.graph.serialise import serialise

MAX_SELF_CONTAINED_BYTES = 2**31 - 2**20
"""Protobuf's limit, less a margin."""

_SMALL_BYTES = 1024
_SHAPE_ELEMENTS = 65536
_PAGE = 4096
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9


def save(model: ir.Model, path: Path) -> Path | None:
    """Write one self-contained file, or above 2 GB also `<name>.data`, whose path is returned."""
    large: list[tuple[ir.TensorProtocol, onnx.TensorProto, bool]] = []

    def put_off(tensor: ir.TensorProtocol, proto: onnx.TensorProto, is_main: bool) -> bool:
        if _is_large(tensor):
            large.append((tensor, proto, is_main))
        return _is_large(tensor)

    proto = serialise(model, put_off)
    size = proto.ByteSize() + sum(tensor.nbytes + 32 for tensor, _, _ in large)
    if size <= MAX_SELF_CONTAINED_BYTES:
        for tensor, into, is_main in large:
            if not is_main:
                into.raw_data = tensor.tobytes()
        with _whole_or_absent(path) as file:
            _stream(proto, {into.name: tensor for tensor, into, is_main in large if is_main}, file)
        return None
    data = path.with_name(f"{path.name}.data")
    offsets: dict[int, int] = {}
    with _whole_or_absent(path) as file, _whole_or_absent(data) as weights:
        for tensor, into, _ in large:
            if id(tensor) not in offsets:
                offsets[id(tensor)] = _append(tensor, weights)
            _refer(into, data.name, offsets[id(tensor)], tensor.nbytes)
        file.write(proto.SerializeToString(deterministic=True))
    return data


class Scratch:
    """A folder of small model files that share one append-only file of weights."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.weights = folder / "weights.bin"
        self.weights.touch()
        self._lock = threading.Lock()
        # Weak, so that having been written keeps no computed tensor in memory.
        self._offsets: dict[int, tuple[weakref.ref[ir.TensorProtocol], int]] = {}

    def write(self, model: ir.Model, stem: str) -> Path:
        """Write `<stem>.onnx`. Each tensor object goes into the weights file once."""
        path = self.folder / f"{stem}.onnx"
        if path.parent != self.folder:
            raise ValueError(f"The stem {stem!r} is not a plain file name.")
        with _whole_or_absent(path) as file:
            file.write(serialise(model, self._place).SerializeToString(deterministic=True))
        return path

    def _place(self, tensor: ir.TensorProtocol, proto: onnx.TensorProto, _: bool) -> bool:
        if not _is_large(tensor):
            return False
        with self._lock:
            known = self._offsets.get(id(tensor))
            if known is None or known[0]() is not tensor:
                with self.weights.open("r+b") as file:
                    known = self._offsets[id(tensor)] = weakref.ref(tensor), _append(tensor, file)
        _refer(proto, self.weights.name, known[1], tensor.nbytes)
        return True


def _is_large(tensor: ir.TensorProtocol) -> bool:
    """Shape inference cannot read external data, so lists of integers count as small for longer."""
    if tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32) and len(tensor.shape) <= 1:
        return tensor.size > _SHAPE_ELEMENTS
    return tensor.nbytes > _SMALL_BYTES


def _append(tensor: ir.TensorProtocol, file: BinaryIO) -> int:
    end = file.seek(0, os.SEEK_END)
    padding = -end % (_PAGE if tensor.nbytes >= 16 * _PAGE else 64)
    file.write(bytes(padding))
    _write_data(tensor, file)
    return end + padding


def _write_data(tensor: ir.TensorProtocol, file: BinaryIO) -> None:
    # NumPy's own `tofile` loses the error number of a full disk.
    if isinstance(tensor, ir.LazyTensor | ir.ExternalTensor):
        tensor.tofile(file)
    else:
        file.write(tensor.tobytes())


def _refer(proto: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    proto.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        proto.external_data.add(key=key, value=str(value))


def _stream(proto: onnx.ModelProto, large: dict[str, ir.TensorProtocol], file: BinaryIO) -> None:
    """Write the model with the data of its large initializers spliced in, one at a time."""
    initializers: list[tuple[bytes, ir.TensorProtocol | None]] = []
    for initializer in proto.graph.initializer:
        tensor = large.get(initializer.name)
        head = initializer.SerializeToString(deterministic=True)
        size = 0 if tensor is None else tensor.nbytes
        if tensor is not None:
            head += _field(_RAW_DATA, size)
        initializers.append((_field(_INITIALIZER, len(head) + size) + head, tensor))
    proto.graph.ClearField("initializer")
    graph = proto.graph.SerializeToString(deterministic=True)
    proto.ClearField("graph")
    size = len(graph) + sum(len(head) for head, _ in initializers) + sum(t.nbytes for t in large.values())
    file.write(proto.SerializeToString(deterministic=True) + _field(_GRAPH, size) + graph)
    for head, tensor in initializers:
        file.write(head)
        if tensor is not None:
            _write_data(tensor, file)


def _field(number: int, size: int) -> bytes:
    """What precedes a length-delimited protobuf field."""
    encoded = bytearray([number << 3 | 2])
    while size >= 0x80:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*encoded, size])


@contextlib.contextmanager
def _whole_or_absent(path: Path) -> Iterator[BinaryIO]:
    """Renaming also lets a model be saved over the file that its weights are mapped from."""
    partial = path.with_name(f".{os.getpid()}-{threading.get_ident()}-{path.name}")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFullError(f"The disk filled up while writing '{path.name}'. Free some space.") from None
        raise
    finally:
        partial.unlink(missing_ok=True)
