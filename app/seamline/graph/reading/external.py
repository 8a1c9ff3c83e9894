"""The names of the files in which a model keeps its weights."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx

from seamline.graph.mapped import ByteRange
from seamline.graph.reading import wire
from seamline.schema.config import PipelineConfig

_HOLD_NO_TENSOR = (onnx.ValueInfoProto, onnx.TypeProto)


def external_locations(model: ByteRange, config: PipelineConfig) -> Iterator[str]:
    """One for each external tensor, as the model spells it."""
    proto, _ = wire.parse(model, config)
    pending: list[Any] = [proto.graph, *proto.functions]
    while pending:
        message = pending.pop()
        if isinstance(message, onnx.TensorProto):
            if message.data_location == onnx.TensorProto.EXTERNAL:
                yield from (entry.value for entry in message.external_data if entry.key == "location")
        elif not isinstance(message, _HOLD_NO_TENSOR):
            for field, value in message.ListFields():
                if field.message_type is not None:
                    pending += [value] if hasattr(value, "ListFields") else value
