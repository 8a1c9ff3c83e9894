"""The files in which a model keeps its weights. The client finds them too, so this imports no ONNX."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from pathlib import Path

from seamline.archives.members import listed, relative_name
from seamline.errors import InvalidModelError
from seamline.graph.reading import sniff
from seamline.graph.reading.fields import SIZED, VARINT, FormatError, fields_of, varint

# By message of onnx.proto: the fields that lead to a tensor.
_HOLDERS = {
    "Model": {7: "Graph", 25: "Function"},
    "Function": {7: "Node", 11: "Attribute"},
    "Graph": {1: "Node", 5: "Tensor", 15: "SparseTensor"},
    "Node": {5: "Attribute"},
    "Attribute": {5: "Tensor", 6: "Graph", 10: "Tensor", 11: "Graph", 22: "SparseTensor", 23: "SparseTensor"},
    "SparseTensor": {1: "Tensor", 2: "Tensor"},
}
_EXTERNAL_DATA, _DATA_LOCATION, _EXTERNAL = 13, 14, 1  # TensorProto
_KEY, _VALUE = 1, 2  # StringStringEntryProto
# How protobuf writes the key of a tensor's external data. A model without these bytes has none.
_LOCATION_KEY = b"\x08location"


def external_names(model: Path) -> list[str]:
    """As clean paths relative to the model, sorted. An archive has none."""
    names = set()
    for location in _locations_in_file(model):
        name = relative_name(location)
        if name is None:
            raise InvalidModelError(
                f"The model names the weight file {listed([location])}, which is absolute or outside the "
                "model's folder, and is never sent or fetched. Save its external data beside it."
            )
        names.add(name)
    return sorted(names)


def _locations_in_file(model: Path) -> set[str]:
    if not model.stat().st_size:
        return set()
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if sniff.container(data[: sniff.HEAD_BYTES]) or data.find(_LOCATION_KEY) < 0:
            return set()
        with memoryview(data) as view:
            return external_locations(view)


def external_locations(model: memoryview) -> set[str]:
    """As the model spells them."""
    found: set[str] = set()
    pending = [("Model", 0, len(model))]
    try:
        while pending:
            message, start, stop = pending.pop()
            if message == "Tensor":
                found.update(_locations(model, start, stop))
                continue
            inner = _HOLDERS[message]
            for number, kind, _, body, end in fields_of(model, start, stop):
                if kind == SIZED and number in inner:
                    pending.append((inner[number], body, end))
    except FormatError:
        raise InvalidModelError(
            "The file is not an ONNX model, or it is cut off or damaged. Download, copy or export it again."
        ) from None
    return found


def _locations(model: memoryview, start: int, stop: int) -> Iterator[str]:
    is_external, entries = False, []
    for number, kind, _, body, end in fields_of(model, start, stop):
        if (number, kind) == (_DATA_LOCATION, VARINT):
            is_external = varint(model, body, end)[0] == _EXTERNAL
        elif (number, kind) == (_EXTERNAL_DATA, SIZED):
            entries.append({n: bytes(model[a:b]) for n, _, _, a, b in fields_of(model, body, end)})
    for entry in entries if is_external else ():
        if entry.get(_KEY) == b"location":
            yield entry.get(_VALUE, b"").decode(errors="replace")


def file_beside(folder: Path, name: str) -> Path | None:
    """The readable file at a clean relative path, if there is one."""
    path = folder
    try:
        for part in name.split("/"):
            path /= part
            if path.is_symlink():
                raise InvalidModelError(
                    f"The weight file {listed([name])} is reached through a link, which is never followed. "
                    "Copy the model and its weights into one folder (cp -L)."
                )
        return path if path.is_file() and os.access(path, os.R_OK) else None
    except OSError:
        return None
