"""Constant nodes as initializers."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

_NUMBERS = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def is_constant(node: ir.Node) -> bool:
    return node.op_type == "Constant" and not node.domain


def constant_tensor(attributes: list[ir.Attr]) -> ir.TensorProtocol | None:
    """What a Constant node with these attributes gives."""
    for attribute in attributes:
        if attribute.name == "value" and attribute.type == ir.AttributeType.TENSOR:
            # `as_tensor` checks a protocol, which costs more than all else that is done with the node.
            tensor: ir.TensorProtocol = attribute.value
            return tensor
        if attribute.name in _NUMBERS:
            return ir.Tensor(np.array(attribute.value, _NUMBERS[attribute.name]))
        if attribute.name in ("value_string", "value_strings"):
            is_list = attribute.name == "value_strings"
            given = attribute.value if is_list else [attribute.value]
            texts = [text.encode() if isinstance(text, str) else text for text in given]
            return ir.StringTensor(texts, shape=ir.Shape([len(texts)] if is_list else []))
    return None


def initializer(name: str | None, tensor: ir.TensorProtocol) -> ir.Value:
    shape = ir.Shape(tensor.shape.numpy())
    return ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)


def constant_of(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The contents of an initializer that the caller cannot override."""
    return None if value is None or value.is_graph_input() else value.const_value
