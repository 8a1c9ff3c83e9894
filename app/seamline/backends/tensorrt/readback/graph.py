"""The ONNX graph that the rules write. Arithmetic on known shapes is done here, and leaves no node."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper

from seamline.backends.tensorrt.readback.layers import Shape, UnreadableError, bytes_of, onnx_type
from seamline.backends.tensorrt.readback.mappings import Mappings

BOOL, INT32, INT64 = TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64
FLOAT, FLOAT16 = TensorProto.FLOAT, TensorProto.FLOAT16
INTEGERS = (TensorProto.INT4, TensorProto.INT8, TensorProto.UINT8, INT32, INT64)

_OPSET, _IR_VERSION = 23, 11
_SMALL_BYTES = 1024
_ALIGNMENT = 64
_COMPARISONS = ("Equal", "Greater", "Less")
_FOLDS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Min": np.minimum,
    "Max": np.maximum,
    "Neg": np.negative,
    "Equal": np.equal,
    "Greater": np.greater,
    "Less": np.less,
    "Where": np.where,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda data, indices, axis=0: np.take(data, indices, axis),
}


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    """Empty for a constant, which gets one when a node uses it."""
    dtype: int
    shape: Shape | None = None
    """Known for a layer's inputs and for constants."""
    known: NDArray[Any] | None = None

    @property
    def dims(self) -> Shape:
        if self.shape is None:
            raise UnreadableError("an input of unknown rank")
        return self.shape

    @property
    def rank(self) -> int:
        return len(self.dims)


Operand = Value | Sequence[int] | float | None
"""A sequence is an int64 constant. A number has the type of the node's data."""


def constant(content: Any, dtype: int = INT64) -> Value:
    array = np.asarray(content, helper.tensor_dtype_to_np_dtype(dtype))
    return Value("", dtype, array.shape, array)


def is_fixed(shape: Shape | None) -> bool:
    return shape is not None and -1 not in shape


class Graph:
    def __init__(self, taken: Sequence[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        """Where new nodes go: the main graph, or a body."""
        self.label = ""
        """Of the layer that is being read."""
        self._prefix = "t"
        while any(name.startswith(self._prefix) for name in taken):
            self._prefix += "_"
        self._numbers = itertools.count()
        self._names: dict[object, str] = {}
        self._initializers: list[tuple[TensorProto, NDArray[Any]]] = []

    def new(self, dtype: int, shape: Shape | None = None) -> Value:
        return Value(f"{self._prefix}{next(self._numbers)}", dtype, shape)

    def op(self, op_type: str, *operands: Operand, dtype: int | None = None, **attributes: Any) -> Value:
        """Add a node with one output, by default of the type of its data."""
        data = operands[1:] if op_type == "Where" else operands
        like = next((each.dtype for each in data if isinstance(each, Value)), INT64)
        inputs = [_as_value(each, like) for each in operands]
        dtype = dtype or (BOOL if op_type in _COMPARISONS else like)
        if op_type in _FOLDS and all(map(_is_small_integer, inputs)):
            try:
                return constant(
                    _FOLDS[op_type](*(each.known for each in inputs if each), **attributes), dtype
                )
            except (ValueError, IndexError):
                # It fails when it runs, if its branch is ever taken.
                pass
        output = self.new(dtype)
        self.add(op_type, inputs, [output], **attributes)
        return output

    def add(
        self, op_type: str, inputs: Sequence[Value | None], outputs: Sequence[Value], /, **attributes: Any
    ) -> None:
        names = [self._name(each) if each else "" for each in inputs]
        name = f"{self.label} #{next(self._numbers)}"
        self.nodes.append(helper.make_node(op_type, names, [v.name for v in outputs], name, **attributes))

    def cast(self, value: Value, dtype: int) -> Value:
        if value.dtype == dtype:
            return value
        if value.known is not None and _is_small_integer(value) and dtype in (BOOL, INT32, INT64, FLOAT):
            return constant(value.known.astype(helper.tensor_dtype_to_np_dtype(dtype)), dtype)
        return replace(self.op("Cast", value, dtype=dtype, to=dtype), shape=value.shape)

    def shape_of(self, value: Value) -> Value:
        return constant(value.shape) if is_fixed(value.shape) else self.op("Shape", value, dtype=INT64)

    def size_of(self, value: Value, axis: int) -> Value:
        """A scalar."""
        if value.shape is not None and value.shape[axis] >= 0:
            return constant(value.shape[axis])
        return self.op("Gather", self.shape_of(value), constant(axis))

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        """To sizes that are all known, or all but one."""
        shape = tuple(shape)
        if value.shape == shape:
            return value
        if value.known is not None:
            return constant(value.known.reshape(shape), value.dtype)
        return replace(self.op("Reshape", value, shape, allowzero=int(0 in shape)), shape=shape)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return value
        shape = None if value.shape is None else tuple(value.shape[axis] for axis in order)
        return replace(self.op("Transpose", value, perm=list(order)), shape=shape)

    def weights(self, weights: Any, shape: Sequence[int]) -> Value | None:
        """A layer's weights, which stay in the parser's memory until written. None if it has none."""
        if weights is None or (weights.size == 0 and 0 not in shape):
            return None
        if isinstance(weights, np.ndarray):
            return constant(weights.reshape(shape), helper.np_dtype_to_tensor_dtype(weights.dtype))
        dtype = onnx_type(weights.dtype)
        if dtype in (TensorProto.INT4, TensorProto.FLOAT4E2M1):
            value = self.new(dtype, tuple(shape))
            self._initializers.append((_header(value.name, value), bytes_of(weights, 4)))
            return value
        element = helper.tensor_dtype_to_np_dtype(dtype)
        return constant(bytes_of(weights, 8 * element.itemsize).view(element).reshape(shape), dtype)

    def model(self, main: onnx.GraphProto, data: BinaryIO, path: Path) -> onnx.ModelProto:
        """Large weights that no file beside `path` holds go to `data`, that file: each once, in any shape."""
        mappings = Mappings(path.parent)
        places: dict[tuple[int, int], tuple[str, int]] = {}
        for header, array in self._initializers:
            tensor = main.initializer.add()
            tensor.CopyFrom(header)
            if array.nbytes <= _SMALL_BYTES:
                tensor.raw_data = array.tobytes()
                continue
            memory = (array.ctypes.data, array.nbytes)
            place = places.get(memory) or mappings.place_of(array)
            if place is None or place[1] % _ALIGNMENT:
                data.write(bytes(-data.tell() % _ALIGNMENT))
                place = places[memory] = path.name, data.tell()
                data.write(array.reshape(-1).view(np.uint8).data)
            tensor.data_location = TensorProto.EXTERNAL
            for key, entry in (("location", place[0]), ("offset", place[1]), ("length", array.nbytes)):
                tensor.external_data.add(key=key, value=str(entry))
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(main, ir_version=_IR_VERSION, opset_imports=opsets)

    def _name(self, value: Value) -> str:
        if value.known is None:
            return value.name
        array = value.known
        key = (
            value.dtype,
            array.shape,
            array.tobytes() if array.nbytes <= _SMALL_BYTES else array.ctypes.data,
        )
        if key not in self._names:
            self._names[key] = self.new(value.dtype).name
            self._initializers.append((_header(self._names[key], value), array))
        return self._names[key]


def _header(name: str, value: Value) -> TensorProto:
    return TensorProto(name=name, data_type=value.dtype, dims=value.dims)


def _as_value(operand: Operand, dtype: int) -> Value | None:
    if operand is None or isinstance(operand, Value):
        return operand
    return constant(operand) if isinstance(operand, Sequence) else constant(operand, dtype)


def _is_small_integer(value: Value | None) -> bool:
    if value is None or value.known is None:
        return False
    return value.dtype in (BOOL, INT32, INT64) and value.known.nbytes <= _SMALL_BYTES
