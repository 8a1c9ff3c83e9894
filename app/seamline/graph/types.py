"""The names that reports and manifests give to ONNX types."""

from __future__ import annotations

import onnx_ir as ir

from seamline.schema.tensor import Tensor

_RENAMED = {ir.DataType.FLOAT: "float32", ir.DataType.DOUBLE: "float64", ir.DataType.UNDEFINED: "unknown"}
_NAMES = {dtype: _RENAMED.get(dtype, dtype.name.lower()) for dtype in ir.DataType}
DTYPES = {name: dtype for dtype, name in _NAMES.items() if name != "unknown"}


def type_name(kind: ir.TypeProtocol | ir.DataType | None) -> str:
    """Like 'float32', 'bool', 'string', 'sequence<int64>', 'optional<float16>' or 'unknown'."""
    if kind is None:
        return "unknown"
    if isinstance(kind, ir.DataType):
        return _NAMES[kind]
    if isinstance(kind, ir.SequenceType):
        return f"sequence<{type_name(kind.elem_type)}>"
    if isinstance(kind, ir.OptionalType):
        return f"optional<{type_name(kind.elem_type)}>"
    return _NAMES[kind.dtype or ir.DataType.UNDEFINED]


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)


def element_bytes(value: ir.Value) -> float:
    """Strings and unknown types count as 8 bytes an element."""
    if value.dtype in (None, ir.DataType.STRING, ir.DataType.UNDEFINED):
        return 8
    assert value.dtype is not None
    return value.dtype.itemsize


def weight_bytes(value: ir.Value) -> int:
    tensor = value.const_value
    if tensor is None:
        return 0
    return tensor.size * 8 if tensor.dtype == ir.DataType.STRING else tensor.nbytes


def describe_tensor(value: ir.Value) -> Tensor:
    """A negative size, which some exporters write for a dynamic dimension, becomes None."""
    shape = None
    if value.shape is not None:
        shape = tuple(
            (dim if dim >= 0 else None) if isinstance(dim, int) else dim.value or None for dim in value.shape
        )
    return Tensor(name=value.name or "", dtype=type_name(value.type), shape=shape)
