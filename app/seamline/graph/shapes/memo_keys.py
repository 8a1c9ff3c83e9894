"""Keys that are equal for nodes which need be worked out only once."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import onnx_ir as ir

from seamline.graph.shapes.contents import MAX_ELEMENTS, Operands
from seamline.graph.types import is_tensor


def attribute_key(attributes: Mapping[str, ir.Attr]) -> Hashable | None:
    """Equal for equal attributes. None where they hold a graph or a large tensor."""
    items: list[Hashable] = []
    for name, attribute in attributes.items():
        value = attribute.value
        if attribute.type == ir.AttributeType.TENSOR and value.size <= MAX_ELEMENTS:
            value = (value.dtype, value.shape.numpy(), str(value.numpy().tolist()))
        elif isinstance(value, list | tuple) and all(isinstance(item, int | float | str) for item in value):
            value = tuple(value)
        elif not isinstance(value, int | float | str | bytes):
            return None
        items.append((name, value))
    return tuple(items)


def memo_key(operands: Operands) -> Hashable | None:
    """Deep models repeat a few nodes on a few shapes, and symbolic arithmetic is slow."""
    node = operands.node
    attributes = attribute_key(node.attributes)
    if attributes is None or not all(value is None or is_tensor(value) for value in node.inputs):
        return None
    return (
        node.domain,
        node.op_type,
        attributes,
        tuple(bool(output.name) for output in node.outputs),
        tuple(None if value is None else value.dtype for value in node.inputs),
        tuple(operands.shapes),
        tuple(None if known is None else tuple(known.flat) for known in operands.contents),
    )
