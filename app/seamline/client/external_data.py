"""Finds the files in which a model keeps its weights, by the rules of the pipeline's own reader."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx

from seamline.errors import InvalidModelError
from seamline.graph.reading import archive, wire
from seamline.graph.reading.members import listed, relative_name
from seamline.schema.config import PipelineConfig

_HOLD_NO_TENSOR = (onnx.ValueInfoProto, onnx.TypeProto)


def external_files(model: Path) -> dict[str, Path]:
    """By their names relative to the model, sorted."""
    # Limits are the server's to apply.
    config = PipelineConfig(max_nodes=sys.maxsize, max_upload_bytes=sys.maxsize)
    source = archive.open_model_files(model, model.parent, config, neighbours=True)
    names = set()
    for location in set(_locations(wire.parse(source.model, config)[0])):
        name = relative_name(location) if isinstance(location, str) else None
        if name is None:
            raise InvalidModelError(
                f"The model names the weight file {listed([location])}, which is absolute or outside the "
                "model's folder, and is never sent. Save the model with its external data beside it."
            )
        names.add(name)
    if missing := sorted(name for name in names if source.beside(name) is None):
        raise InvalidModelError(
            f"The model keeps weights in files that are not in {model.parent}: {listed(missing)}. "
            "Put them beside the model."
        )
    return {name: model.parent / name for name in sorted(names)}


def _locations(model: onnx.ModelProto) -> Iterator[str]:
    pending: list[Any] = [model.graph, *model.functions]
    while pending:
        message = pending.pop()
        if isinstance(message, onnx.TensorProto):
            if message.data_location == onnx.TensorProto.EXTERNAL:
                yield from (entry.value for entry in message.external_data if entry.key == "location")
        elif not isinstance(message, _HOLD_NO_TENSOR):
            for field, value in message.ListFields():
                if field.message_type is not None:
                    pending += [value] if hasattr(value, "ListFields") else value
