"""The unknowns of a graph's shapes, and arithmetic over them."""

from __future__ import annotations

import math
import operator
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, TypeAlias

import onnx_ir as ir
import sympy

Dim: TypeAlias = "int | sympy.Expr"
Dims: TypeAlias = "tuple[Dim, ...]"
Number: TypeAlias = int | Fraction
Kind = Literal["input", "opaque", "data", "input_value", "computed_value", "opaque_value"]

_PROBES = 32
_PROBE_SIZES = (*range(1, 13), 17, 24, 33, 64, 101, 257, 1000, 4099, 30_011, 2**20 + 7, 2**24)
_LONGEST_EXPRESSION = 80
_OPERATIONS: dict[str, Callable[..., Number]] = {
    "min": min,
    "max": max,
    "equal": lambda a, b: int(a == b),
    "less": lambda a, b: int(a < b),
    "same": lambda a: a,
}


@dataclass(frozen=True)
class Root:
    """An unknown that no expression gives.

    `input`: a dimension of a model input. `opaque`: follows from those, in a way that inference lost.
    `data`: a size that depends on data. A `value` is an element of an integer tensor that sets a shape:
    of a model input, computed from data, or computed from shapes in a way that inference lost.
    """

    kind: Kind
    label: str
    tensor: str = ""
    index: int = 0
    """The axis of `tensor` at which it first appears or, for a value, the flat index."""
    limit: Dim | None = None
    """For a size known to lie in 0..limit."""

    @property
    def is_data(self) -> bool:
        return self.kind in ("data", "input_value", "computed_value")

    @property
    def is_value(self) -> bool:
        return self.kind.endswith("value")


class Symbols:
    """Roots, and definitions over them.

    sympy's Min and Max are slow and nest without end, so each becomes a defined symbol of its own.
    Equal expressions are recognised by their values at a fixed set of probe points, which is cheap
    where proving it is not. The points run from 1 (0 for what may be empty) to 2**24.
    """

    def __init__(self) -> None:
        self.roots: dict[sympy.Symbol, Root] = {}
        self._definitions: dict[sympy.Symbol, tuple[str, Dims]] = {}
        self._defined: dict[tuple[str, Dims], Dim] = {}
        self._points: list[dict[sympy.Symbol, Number]] = [{} for _ in range(_PROBES)]
        self._by_fingerprint: dict[tuple[Number, ...], Dim] = {}
        self._canonical: dict[Dim, Dim] = {}
        self._roots_of: dict[Dim, frozenset[sympy.Symbol]] = {}
        self._as_ir: dict[Dim, ir.SymbolicDim] = {}
        self._order: dict[sympy.Symbol, int] = {}
        self._unprobed: set[sympy.Symbol] = set()

    def add_root(self, root: Root, *, may_be_zero: bool = False) -> sympy.Symbol:
        plain = root.kind == "input" and root.label.isidentifier() and root.label.isascii()
        symbol = self._new_symbol(root.label if plain and not root.label.startswith("_") else None)
        self.roots[symbol] = root
        self._roots_of[symbol] = frozenset([symbol])
        sizes: tuple[int, ...] = _PROBE_SIZES
        if may_be_zero or root.is_data or root.is_value:
            sizes = (0, *sizes)
        if root.is_value:
            sizes = (-1, *sizes)
        draw = random.Random(len(self.roots))
        values = [*sizes, *draw.choices(sizes, k=_PROBES - 2 - len(sizes))]
        draw.shuffle(values)
        self._remember(symbol, [sizes[0], *values, sizes[-1] + len(self.roots)])
        return symbol

    def canonical(self, dim: Dim) -> Dim:
        """The first expression met that equals `dim`, or an int where it is constant."""
        if isinstance(dim, int):
            return dim
        if dim not in self._canonical:
            values, probed = self._fingerprint(dim), self._can_probe(dim)
            known = self._known(values) if probed else None
            if known is None:
                short = len(str(dim)) <= _LONGEST_EXPRESSION
                known = dim if short else self._define("same", (dim,), values, probed=probed)
                if probed:
                    self._by_fingerprint[values] = known
            self._canonical[dim] = known
        return self._canonical[dim]

    def apply(self, operation: str, *arguments: Dim) -> Dim:
        """min, max, equal or less."""
        if all(isinstance(argument, int) for argument in arguments):
            return int(_OPERATIONS[operation](*arguments))
        key = (operation, tuple(map(self.canonical, arguments)))
        if key not in self._defined:
            columns = [self._fingerprint(argument) for argument in key[1]]
            values = tuple(map(_OPERATIONS[operation], *columns))
            # Two sides that cross may be equal at a single point, between the probes.
            crosses = operation == "equal" and {-1, 1} <= set(map(_compare, *columns))
            probed = not crosses and all(map(self._can_probe, key[1]))
            known = self._known(values) if probed else None
            self._defined[key] = self._define(*key, values, probed=probed) if known is None else known
        return self._defined[key]

    def broadcast(self, a: Dim, b: Dim) -> Dim | None:
        """None where the two cannot broadcast."""
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        if isinstance(a, int) or isinstance(b, int):
            return None if isinstance(a, int) and isinstance(b, int) else a if isinstance(a, int) else b
        if self.roots_of(a) != self.roots_of(b):
            return self.apply("max", a, b)
        # Over the same unknowns, both vary together, so they are equal wherever the model runs at all.
        return min(a, b, key=lambda dim: (dim not in self.roots, len(str(dim))))

    def is_negative(self, dim: Dim) -> bool | None:
        """None where it depends."""
        signs = {value < 0 for value in self._fingerprint(dim)}
        return signs.pop() if len(signs) == 1 and self._can_probe(dim) else None

    def roots_of(self, dim: Dim) -> frozenset[sympy.Symbol]:
        if isinstance(dim, int):
            return frozenset()
        if dim not in self._roots_of:
            self._roots_of[dim] = frozenset().union(*(self._roots_of[s] for s in dim.free_symbols))
        return self._roots_of[dim]

    def depends_on_data(self, dims: Iterable[Dim]) -> bool:
        return any(self.roots[root].is_data for dim in dims for root in self.roots_of(dim))

    def evaluator(self, dim: Dim) -> Callable[[Mapping[sympy.Symbol, int]], int]:
        """A function from the values of `roots_of(dim)` to the value of `dim`."""
        needed: set[sympy.Symbol] = set()
        stack = [dim]
        while stack:
            for symbol in getattr(stack.pop(), "free_symbols", ()):
                if symbol in self._definitions and symbol not in needed:
                    needed.add(symbol)
                    stack.extend(self._definitions[symbol][1])
        steps = sorted(needed, key=self._order.__getitem__)
        roots = self.roots_of(dim)

        def evaluate(bindings: Mapping[sympy.Symbol, int]) -> int:
            point: dict[sympy.Symbol, Number] = {root: bindings[root] for root in roots}
            for symbol in steps:
                operation, arguments = self._definitions[symbol]
                point[symbol] = _OPERATIONS[operation](*(_value(argument, point) for argument in arguments))
            return math.floor(_value(dim, point))

        return evaluate

    def label(self, dim: Dim) -> int | str:
        """For people and for files: an input's dimension keeps the name that its author gave it."""
        if isinstance(dim, int):
            return dim
        root = self.roots.get(dim)
        return root.label if root is not None and root.kind == "input" else str(self.to_ir(dim))

    def to_ir(self, dim: Dim) -> int | ir.SymbolicDim:
        if isinstance(dim, int):
            return dim
        if dim not in self._as_ir:
            self._as_ir[dim] = ir.SymbolicDim(dim)
        return self._as_ir[dim]

    def from_ir(self, dim: int | ir.SymbolicDim) -> Dim | None:
        """None for a dimension that involves a symbol from elsewhere."""
        if isinstance(dim, int):
            return dim
        expression = dim._expr  # onnx-ir has no public accessor.
        if expression is None or not all(symbol in self._order for symbol in expression.free_symbols):
            return None
        return self.canonical(expression)

    def _new_symbol(self, name: str | None) -> sympy.Symbol:
        # The same assumptions as onnx-ir's parser makes, or equal names would be unequal symbols.
        symbol = sympy.Symbol(name or f"_s{len(self._order)}", integer=True, positive=True)
        self._order[symbol] = len(self._order)
        return symbol

    def _define(
        self, operation: str, arguments: Dims, values: Iterable[Number], *, probed: bool
    ) -> sympy.Symbol:
        symbol = self._new_symbol(None)
        self._definitions[symbol] = (operation, arguments)
        self._roots_of[symbol] = frozenset().union(*map(self.roots_of, arguments))
        if not probed:
            self._unprobed.add(symbol)
        self._remember(symbol, values)
        return symbol

    def _can_probe(self, dim: Dim) -> bool:
        return isinstance(dim, int) or not self._unprobed or self._unprobed.isdisjoint(dim.free_symbols)

    def _remember(self, symbol: sympy.Symbol, values: Iterable[Number]) -> None:
        values = tuple(values)
        for point, value in zip(self._points, values, strict=True):
            point[symbol] = value
        self._canonical[symbol] = symbol
        if symbol not in self._unprobed:
            self._by_fingerprint[values] = symbol

    def _fingerprint(self, dim: Dim) -> tuple[Number, ...]:
        return tuple(_value(dim, point) for point in self._points)

    def _known(self, values: tuple[Number, ...]) -> Dim | None:
        if len(set(values)) == 1:
            return int(values[0]) if values[0] == int(values[0]) else sympy.Rational(values[0])
        return self._by_fingerprint.get(values)


def _compare(a: Number, b: Number) -> int:
    return (a > b) - (a < b)


def _power(base: Number, exponent: Number) -> Number:
    if exponent >= 0:
        return base ** int(exponent)
    return Fraction(base) ** int(exponent) if base else 0


_FUNCTIONS: dict[Any, Callable[..., Number]] = {
    sympy.Add: lambda *terms: sum(terms),
    sympy.Mul: lambda *factors: math.prod(factors),
    sympy.Pow: _power,
    sympy.floor: math.floor,
    sympy.ceiling: math.ceil,
    sympy.Min: min,
    sympy.Max: max,
    sympy.Mod: lambda a, b: operator.mod(a, b) if b else 0,
    sympy.Abs: abs,
    sympy.sign: lambda a: _compare(a, 0),
}


def _value(dim: Dim, point: Mapping[sympy.Symbol, Number]) -> Number:
    if isinstance(dim, int):
        return dim
    if dim.is_Symbol:
        return point[dim]
    if dim.is_Rational:
        return int(dim.p) if dim.q == 1 else Fraction(int(dim.p), int(dim.q))
    return _FUNCTIONS[dim.func](*(_value(argument, point) for argument in dim.args))
