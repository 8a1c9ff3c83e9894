"""The contents of the small tensors that shapes are computed from, as arrays of expressions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx_ir as ir
import sympy

from seamline.graph.shapes.symbols import Dim, Dims, Symbols

Contents: TypeAlias = npt.NDArray[Any]

MAX_ELEMENTS = 64

_ARITHMETIC = frozenset({"Cast", "Add", "Sub", "Mul", "Div", "Neg", "Range", "ReduceProd", "ReduceSum"})
_SIGNIFICANT_BITS = {
    ir.DataType.BFLOAT16: 8,
    ir.DataType.FLOAT16: 11,
    ir.DataType.FLOAT: 24,
    ir.DataType.DOUBLE: 53,
}


class UnknownError(Exception):
    """A rule needs something that is not known."""


@dataclass(frozen=True)
class Operands:
    """What is known of a node's inputs."""

    node: ir.Node
    symbols: Symbols
    shapes: Sequence[Dims | None]
    contents: Sequence[Contents | None]

    def has(self, index: int) -> bool:
        return index < len(self.node.inputs) and self.node.inputs[index] is not None

    def shape(self, index: int) -> Dims:
        if (dims := self.shapes[index]) is None:
            raise UnknownError
        return dims

    def array(self, index: int) -> Contents:
        if (array := self.contents[index]) is None:
            raise UnknownError
        return array

    def items(self, index: int, attribute: str = "") -> list[Dim] | None:
        """An input's elements or, at older opsets, an attribute's. None where there is neither."""
        if self.has(index):
            return list(self.array(index).flat)
        found = self.node.attributes.get(attribute)
        return None if found is None else list(found.as_ints())

    def ints(self, index: int, attribute: str = "") -> list[int] | None:
        items = self.items(index, attribute)
        if items is not None and not all(isinstance(item, int) for item in items):
            raise UnknownError
        return items

    def attribute(self, name: str, default: int) -> int:
        return self.node.attributes.get_int(name, default)


def as_contents(items: Sequence[Dim], shape: Sequence[int]) -> Contents:
    array = np.empty(len(items), dtype=object)
    array[:] = items
    return array.reshape(shape)


def of_constant(tensor: ir.TensorProtocol) -> Contents | None:
    if tensor.size > MAX_ELEMENTS or tensor.dtype == ir.DataType.STRING:
        return None
    array = tensor.numpy()
    if not tensor.dtype.is_floating_point():
        return as_contents([int(item.real) for item in array.flat], array.shape)
    numbers = [float(item) for item in array.flat]
    if not all(map(math.isfinite, numbers)):
        return None
    return as_contents([int(n) if n.is_integer() else sympy.Rational(n) for n in numbers], array.shape)


def compute(operands: Operands, dims: Sequence[int]) -> Contents | None:
    """The contents of a node's first output, whose shape is `dims`; None where they are not known."""
    rule = RULES.get(operands.node.op_type)
    if rule is None or operands.node.domain:
        return None
    try:
        items = np.asarray(rule(operands, dims), dtype=object).flat
        dtype = operands.node.outputs[0].dtype if operands.node.op_type in _ARITHMETIC else None
        return as_contents(
            [operands.symbols.canonical(as_type(operands.symbols, i, dtype)) for i in items], dims
        )
    except (UnknownError, ValueError, IndexError, ZeroDivisionError, OverflowError):
        return None


def as_type(symbols: Symbols, number: Dim, dtype: ir.DataType | None) -> Dim:
    """An exact result, as this type holds it. Raises `UnknownError` where it may wrap or overflow."""
    if dtype in (None, ir.DataType.BOOL, ir.DataType.INT64):
        return number
    if dtype in _SIGNIFICANT_BITS and (dtype.bitwidth > 16 or symbols.fits(number, -(2**15), 2**15)):
        return symbols.rounded(number, _SIGNIFICANT_BITS[dtype])
    if dtype.is_integer() and symbols.fits(number, int(dtype.min), int(dtype.max)):
        return number
    raise UnknownError


def floor_divide(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise UnknownError
    return a // b if isinstance(a, int) and isinstance(b, int) else sympy.floor(sympy.sympify(a) / b)


def _truncate(symbols: Symbols, number: Dim) -> Dim:
    if isinstance(number, int) or number.is_integer:
        return number
    down, up = symbols.to_integer(sympy.floor, number), symbols.to_integer(sympy.ceiling, number)
    if (negative := symbols.is_negative(number, in_range=True)) is None:
        return down + symbols.apply("less", number, 0) * (up - down)
    return up if negative else down


def _elementwise(function: Callable[..., Dim]) -> Callable[[Operands, Sequence[int]], Any]:
    def rule(operands: Operands, _: Sequence[int]) -> Any:
        arrays = [operands.array(index) for index in range(len(operands.node.inputs))]
        return np.frompyfunc(functools.partial(function, operands), len(arrays), 1)(*arrays)

    return rule


def _is_float(operands: Operands) -> bool:
    dtype = operands.node.outputs[0].dtype
    return dtype is not None and dtype.is_floating_point()


def _divide(operands: Operands, a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise UnknownError
    ratio = sympy.sympify(a) / b
    return ratio if _is_float(operands) else _truncate(operands.symbols, ratio)


def _remainder(operands: Operands, a: Dim, b: Dim) -> Dim:
    quotient = floor_divide(a, b)
    if operands.attribute("fmod", 0):
        quotient = _truncate(operands.symbols, sympy.sympify(a) / b)
    return a - b * quotient


def _cast(operands: Operands, a: Dim) -> Dim:
    if operands.node.outputs[0].dtype == ir.DataType.BOOL:
        return 1 - operands.symbols.apply("equal", a, 0)
    return a if _is_float(operands) else _truncate(operands.symbols, a)


def _clip(operands: Operands, _: Sequence[int]) -> Any:
    if operands.node.attributes:
        raise UnknownError
    items = list(operands.array(0).flat)
    for index, operation in ((1, "max"), (2, "min")):
        for bound in operands.items(index) or ():
            items = [operands.symbols.apply(operation, item, bound) for item in items]
    return items


def _slice(operands: Operands, _: Sequence[int]) -> Any:
    array = operands.array(0)
    starts, ends = operands.ints(1, "starts") or [], operands.ints(2, "ends") or []
    index = [slice(None)] * array.ndim
    axes, steps = operands.ints(3, "axes") or range(len(starts)), operands.ints(4) or [1] * len(starts)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        index[axis] = slice(start, end, step)
    return array[tuple(index)]


def _gather(operands: Operands, _: Sequence[int]) -> Any:
    indices = np.array(operands.ints(1), dtype=np.int64).reshape(operands.array(1).shape)
    return np.take(operands.array(0), indices, axis=operands.attribute("axis", 0))


def _fill(operands: Operands, dims: Sequence[int]) -> Any:
    tensor = operands.node.attributes.get_tensor("value")
    value = as_contents([0], ()) if tensor is None else of_constant(tensor)
    if value is None:
        raise UnknownError
    return list(value.flat) * math.prod(dims)


def _reduce(function: Callable[[Operands, list[Dim]], Dim]) -> Callable[[Operands, Sequence[int]], Any]:
    def rule(operands: Operands, dims: Sequence[int]) -> Any:
        if math.prod(dims) != 1:
            raise UnknownError
        return [function(operands, list(operands.array(0).flat))]

    return rule


def _extreme(operation: str) -> Callable[..., Dim]:
    return lambda o, *items: functools.reduce(functools.partial(o.symbols.apply, operation), items)


def _same(operands: Operands, _: Sequence[int]) -> Any:
    return operands.array(0)


RULES: dict[str, Callable[[Operands, Sequence[int]], Any]] = {
    "Shape": lambda o, _: o.shape(0)[o.attribute("start", 0) : o.attribute("end", len(o.shape(0)))],
    "Size": lambda o, _: [math.prod(o.shape(0))],
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), _same),
    "Concat": lambda o, _: np.concatenate([o.array(i) for i in range(len(o.shapes))], o.attribute("axis", 0)),
    "Transpose": lambda o, _: o.array(0).transpose(o.ints(1, "perm")),
    "Expand": lambda o, dims: np.broadcast_to(o.array(0), dims),
    "Tile": lambda o, _: np.tile(o.array(0), o.ints(1) or ()),
    "Range": lambda o, dims: [o.array(0).flat[0] + i * o.array(2).flat[0] for i in range(dims[0])],
    "Slice": _slice,
    "Gather": _gather,
    "ConstantOfShape": _fill,
    "Clip": _clip,
    "Cast": _elementwise(_cast),
    "Add": _elementwise(lambda _, a, b: a + b),
    "Sub": _elementwise(lambda _, a, b: a - b),
    "Mul": _elementwise(lambda _, a, b: a * b),
    "Div": _elementwise(_divide),
    "Mod": _elementwise(_remainder),
    "Neg": _elementwise(lambda _, a: -a),
    "Abs": _elementwise(lambda o, a: o.symbols.apply("max", a, -a)),
    "Floor": _elementwise(lambda o, a: o.symbols.to_integer(sympy.floor, a)),
    "Ceil": _elementwise(lambda o, a: o.symbols.to_integer(sympy.ceiling, a)),
    "Min": _elementwise(_extreme("min")),
    "Max": _elementwise(_extreme("max")),
    "Equal": _elementwise(lambda o, a, b: o.symbols.apply("equal", a, b)),
    "Less": _elementwise(lambda o, a, b: o.symbols.apply("less", a, b)),
    "Greater": _elementwise(lambda o, a, b: o.symbols.apply("less", b, a)),
    "LessOrEqual": _elementwise(lambda o, a, b: 1 - o.symbols.apply("less", b, a)),
    "GreaterOrEqual": _elementwise(lambda o, a, b: 1 - o.symbols.apply("less", a, b)),
    "Not": _elementwise(lambda _, a: 1 - a),
    "And": _elementwise(lambda _, a, b: a * b),
    "Or": _elementwise(lambda _, a, b: a + b - a * b),
    "Where": _elementwise(lambda _, c, a, b: c * a + (1 - c) * b),
    "ReduceProd": _reduce(lambda _, items: math.prod(items)),
    "ReduceSum": _reduce(lambda _, items: sum(items)),
}
