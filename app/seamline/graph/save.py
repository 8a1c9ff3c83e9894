"""Writing models without changing them, and without holding their weights in memory."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from seamline.atomic import atomic_write
from seamline.errors import DiskFullError, is_disk_full
from seamline.graph.ir_version import lowest_ir_version
from seamline.graph.mapped import data_of
from seamline.graph.memo import PerTensor
from seamline.graph.serialise import serialise

MAX_SELF_CONTAINED_BYTES = 2**31 - 2**20
"""Protobuf's limit, less a margin."""

_SMALL_BYTES = 1024
_SHAPE_ELEMENTS = 65536
_PAGE = 4096
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9


@dataclass(frozen=True)
class SelfContained:
    """The bytes of a model's file, with the data of its large initializers spliced in when it is read."""

    pieces: Sequence[bytes | ir.TensorProtocol]

    @property
    def size(self) -> int:
        return sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in self.pieces)

    def chunks(self) -> Iterator[bytes]:
        for piece in self.pieces:
            yield from (piece,) if isinstance(piece, bytes) else data_of(piece)


def self_contained(model: ir.Model) -> SelfContained | None:
    """None above 2 GB."""
    proto, large = _without_weights(model)
    if proto.ByteSize() + sum(tensor.nbytes + 32 for tensor, _, _ in large) > MAX_SELF_CONTAINED_BYTES:
        return None
    for tensor, into, is_main in large:
        if not is_main:
            into.raw_data = tensor.tobytes()
    return _spliced(proto, {into.name: tensor for tensor, into, is_main in large if is_main})


def save(model: ir.Model, path: Path) -> Path | None:
    """Write one self-contained file, or above 2 GB also `<name>.data`, whose path is returned."""
    if whole := self_contained(model):
        with _writing(path) as file:
            file.writelines(whole.chunks())
        return None
    proto, large = _without_weights(model)
    data = path.with_name(f"{path.name}.data")
    offsets: dict[int, int] = {}
    with _writing(path) as file, _writing(data) as weights:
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
        self._offset_of = PerTensor(self._append)

    def write(self, model: ir.Model, stem: str) -> Path:
        """Write `<stem>.onnx`. Each tensor object goes into the weights file once."""
        path = self.folder / f"{stem}.onnx"
        if path.parent != self.folder:
            raise ValueError(f"The stem {stem!r} is not a plain file name.")
        with _writing(path) as file:
            file.write(serialise(model, self._place).SerializeToString(deterministic=True))
        return path

    def prepare(self, tensors: Iterable[ir.TensorProtocol]) -> None:
        """Do now what `write` will need for these weights."""
        for tensor in filter(_is_large, tensors):
            self._offset_of(tensor)

    def _place(self, tensor: ir.TensorProtocol, proto: onnx.TensorProto, _: bool) -> bool:
        if not _is_large(tensor):
            return False
        _refer(proto, self.weights.name, self._offset_of(tensor), tensor.nbytes)
        return True

    def _append(self, tensor: ir.TensorProtocol) -> int:
        with self._lock, self.weights.open("r+b") as file:
            return _append(tensor, file)


class Shipment:
    """A folder of small model files for another machine. No file changes, and no weight is written twice."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._place_of: PerTensor[tuple[Path, int]] = PerTensor(self._append)

    def write(self, model: ir.Model) -> list[Path]:
        """The model's file, then those that hold its weights. The weights that are new make one file."""
        needed: dict[Path, None] = {}

        def place(tensor: ir.TensorProtocol, proto: onnx.TensorProto, _: bool) -> bool:
            if _is_large(tensor):
                weights, offset = self._place_of(tensor)
                needed[weights] = None
                _refer(proto, weights.name, offset, tensor.nbytes)
            return _is_large(tensor)

        with self._lock:
            path = self.folder / f"model-{next(self._numbers)}.onnx"
            self._newest = path.with_suffix(".weights")
            with _writing(path) as file:
                file.write(serialise(model, place).SerializeToString(deterministic=True))
        return [path, *needed]

    def _append(self, tensor: ir.TensorProtocol) -> tuple[Path, int]:
        with self._newest.open("ab") as file:
            return self._newest, _append(tensor, file)


def _without_weights(
    model: ir.Model,
) -> tuple[onnx.ModelProto, list[tuple[ir.TensorProtocol, onnx.TensorProto, bool]]]:
    """The proto, and what `serialise` says of each large tensor that was left out of it."""
    large = []

    def put_off(tensor: ir.TensorProtocol, proto: onnx.TensorProto, is_main: bool) -> bool:
        if _is_large(tensor):
            large.append((tensor, proto, is_main))
        return _is_large(tensor)

    proto = serialise(model, put_off)
    proto.ir_version = lowest_ir_version(proto)
    return proto, large


def _is_large(tensor: ir.TensorProtocol) -> bool:
    """Shape inference cannot read external data, so lists of integers count as small for longer."""
    if tensor.dtype in (ir.DataType.INT64, ir.DataType.INT32) and len(tensor.shape) <= 1:
        return tensor.size > _SHAPE_ELEMENTS
    return tensor.nbytes > _SMALL_BYTES


def _append(tensor: ir.TensorProtocol, file: BinaryIO) -> int:
    end = file.seek(0, os.SEEK_END)
    padding = -end % (_PAGE if tensor.nbytes >= 16 * _PAGE else 64)
    file.write(bytes(padding))
    file.writelines(data_of(tensor))
    return end + padding


def _refer(proto: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    proto.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        proto.external_data.add(key=key, value=str(value))


def _spliced(proto: onnx.ModelProto, large: dict[str, ir.TensorProtocol]) -> SelfContained:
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
    start = proto.SerializeToString(deterministic=True) + _field(_GRAPH, size) + graph
    return SelfContained([start, *(piece for pair in initializers for piece in pair if piece is not None)])


def _field(number: int, size: int) -> bytes:
    """What precedes a length-delimited protobuf field."""
    encoded = bytearray([number << 3 | 2])
    while size >= 0x80:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*encoded, size])


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[BinaryIO]:
    """Renaming also lets a model be saved over the file that its weights are mapped from."""
    try:
        with atomic_write(path) as file:
            yield file
    except OSError as error:
        if is_disk_full(error):
            raise DiskFullError(f"The disk filled up while writing '{path.name}'. Free some space.") from None
        raise
