"""The unknowns of a graph's shapes, and arithmetic over them."""

from __future__ import annotations

import itertools
import math
import operator
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, TypeAlias

import onnx_ir as ir
import sympy

from seamline.graph.shapes.solver import Claim, UndecidedError

Dim: TypeAlias = "int | sympy.Expr"
Dims: TypeAlias = "tuple[Dim, ...]"
Number: TypeAlias = int | Fraction
Relation: TypeAlias = "tuple[Dim, Literal['<', '<=', '=', 'distinct', '>=', '>'], Dim]"
Box: TypeAlias = "Mapping[sympy.Symbol, tuple[int, int]]"
Kind = Literal["input", "opaque", "data", "input_value", "computed_value", "opaque_value"]

LARGEST_SIZE = 2**31 - 1

_PROBES = 32
_PROBE_SIZES = (*range(1, 13), 17, 24, 33, 64, 101, 257, 1000, 4099, 30_011, 2**20 + 7, 2**24)
_LONGEST_EXPRESSION = 80
_POWERS_OF_TWO = frozenset(2**power for power in range(11))
_OPERATIONS: dict[str, Callable[..., Number]] = {
    "min": min,
    "max": max,
    "broadcast": lambda a, b: a and b and max(a, b),
    "equal": lambda a, b: int(a == b),
    "less": lambda a, b: int(a < b),
    "round": lambda a, bits: _rounded(Fraction(a), bits),
    "same": lambda a: a,
}
_RELATIONS = {
    "<": operator.lt,
    "<=": operator.le,
    "=": operator.eq,
    "distinct": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
# Z3 knows only limits on rounding, so it may offer a point at which the claim does not really hold.
_MOST_FALSE_POINTS = 16
_MOST_TRIED_POINTS = 4096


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
    estimate: Dim | None = None
    """What all runs suggest. It guides the size's range, and never stands for the size."""

    @property
    def is_data(self) -> bool:
        return self.kind in ("data", "input_value", "computed_value")

    @property
    def is_value(self) -> bool:
        return self.kind.endswith("value")


class Symbols:
    """Roots, and definitions over them.

    sympy's Min and Max are slow and nest without end, so each becomes a defined symbol of its own.
    Two expressions are one only where that is proven for all sizes, since ONNX Runtime also serves calls
    outside the profiles. Their values at a fixed set of probe points say which pairs are worth a proof.
    """

    def __init__(self) -> None:
        self.roots: dict[sympy.Symbol, Root] = {}
        self.comparisons: dict[Dim, None] = {}
        """For each pair of sizes that the graph compares, their difference."""
        self._domain: dict[sympy.Symbol, tuple[int, int]] = {}
        self._ranges: dict[sympy.Symbol, tuple[int, int]] = {}
        self._definitions: dict[sympy.Symbol, tuple[str, Dims]] = {}
        self._defined: dict[tuple[str, Dims], Dim] = {}
        self._points: list[dict[sympy.Symbol, Number]] = [{} for _ in range(_PROBES)]
        self._by_fingerprint: dict[tuple[Number, ...], list[Dim]] = {}
        self._canonical: dict[Dim, Dim] = {}
        self._proofs: dict[tuple[tuple[Relation, ...], bool], bool] = {}
        self._roots_of: dict[Dim, frozenset[sympy.Symbol]] = {}
        self._as_ir: dict[Dim, ir.SymbolicDim] = {}
        self._order: dict[sympy.Symbol, int] = {}

    def add_root(self, root: Root, within: tuple[int, int] | None = None) -> sympy.Symbol:
        """An input's dimension is at least 1, unless the job's range for it, `within`, starts at 0."""
        plain = root.kind == "input" and root.label.isidentifier() and root.label.isascii()
        symbol = self._new_symbol(root.label if plain and not root.label.startswith("_") else None)
        self.roots[symbol] = root
        self._roots_of[symbol] = frozenset([symbol])
        least = (
            -LARGEST_SIZE if root.is_value else int(root.kind == "input" and (not within or within[0] > 0))
        )
        self._domain[symbol] = (least, LARGEST_SIZE)
        self._ranges[symbol] = within or self._domain[symbol]
        sizes = (*range(max(least, -1), 1), *_PROBE_SIZES)
        draw = random.Random(len(self.roots))
        values = [*sizes, *draw.choices(sizes, k=_PROBES - 2 - len(sizes))]
        draw.shuffle(values)
        for point, value in zip(self._points, [sizes[0], *values, sizes[-1] + len(self.roots)], strict=True):
            point[symbol] = value
        self.canonical(symbol)
        return symbol

    def canonical(self, dim: Dim) -> Dim:
        """The first expression met that equals `dim`, or an int where it is constant."""
        if isinstance(dim, int):
            return dim
        if dim.is_Rational:
            return int(dim) if dim.is_Integer else dim
        if dim not in self._canonical:
            values = self._fingerprint(dim)
            alike = self._by_fingerprint.setdefault(values, [])
            constant = [self.canonical(sympy.Rational(values[0]))] if len(set(values)) == 1 else []
            known = next(
                (other for other in (*constant, *alike) if self.never((dim, "distinct", other))), None
            )
            if known is None:
                known = dim if len(str(dim)) <= _LONGEST_EXPRESSION else self._define("same", (dim,))
                self._canonical[known] = known
                alike.append(known)
            self._canonical[dim] = known
        return self._canonical[dim]

    def apply(self, operation: str, *arguments: Dim) -> Dim:
        """min, max, broadcast, equal or less."""
        if all(isinstance(argument, int) for argument in arguments):
            return int(_OPERATIONS[operation](*arguments))
        a, b = map(self.canonical, arguments)
        if (key := (operation, (a, b))) not in self._defined:
            self._defined[key] = self.canonical(self._define(*key))
            if operation != "broadcast":
                self.comparisons[a - b] = None
        return self._defined[key]

    def rounded(self, dim: Dim, bits: int) -> Dim:
        """To a float with this many significant bits. In float32, 23 * (224 / 23) is less than 224."""
        if isinstance(dim, int) or dim.is_Rational:
            return self.canonical(sympy.Rational(_rounded(Fraction(str(dim)), bits)))
        above, below = dim.as_numer_denom()
        if above.is_integer and below in _POWERS_OF_TWO and self.fits(above, -(2**bits), 2**bits):
            return dim
        if (key := ("round", (self.canonical(dim), bits))) not in self._defined:
            self._defined[key] = self._define(*key)
        return self._defined[key]

    def to_integer(self, function: Callable[[Dim], Dim], dim: Dim) -> Dim:
        """`sympy.floor` or `sympy.ceiling`, without the roundings that are proven to change nothing."""
        plain = dim
        for symbol in reversed(self._defined_in([dim])):
            operation, arguments = self._definitions[symbol]
            plain = sympy.sympify(plain).subs(symbol, arguments[0]) if operation == "round" else plain
        same = plain is dim or self.never((function(dim), "distinct", function(plain)), in_range=True)
        return function(plain if same else dim)

    def fits(self, dim: Dim, least: int, most: int) -> bool:
        """Within the job's ranges. A size that has no range is taken to fit a type of 24 bits or more."""
        if most >= 2**24 and any(self._ranges[root] == self._domain[root] for root in self.roots_of(dim)):
            return True
        return self.never((dim, "<", least), in_range=True) and self.never((dim, ">", most), in_range=True)

    def broadcast(self, a: Dim, b: Dim) -> Dim | None:
        """None where the two cannot broadcast."""
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        if isinstance(a, int) or isinstance(b, int):
            return None if isinstance(a, int) and isinstance(b, int) else a if isinstance(a, int) else b
        # Wherever the model runs, the two are equal or one is 1. So the result is one that is never 1 alone.
        simple, other = sorted((a, b), key=lambda dim: (dim not in self.roots, len(str(dim))))
        for kept, dropped in ((simple, other), (other, simple)):
            if self.never((kept, "=", 1), (dropped, "distinct", 1)):
                return kept
        return self.apply("broadcast", a, b)

    def never(self, *relations: Relation, in_range: bool = False) -> bool:
        """Whether it is proven that these never hold together: at any size, or within the job's ranges."""
        if (key := (relations, in_range)) not in self._proofs:
            try:
                self._proofs[key] = self.solve(relations, self._ranges if in_range else self._domain) is None
            except UndecidedError:
                self._proofs[key] = False
        return self._proofs[key]

    def solve(self, relations: Sequence[Relation], box: Box) -> dict[sympy.Symbol, int] | None:
        """Values of the roots in `box` at which all relations may hold, if any. Raises `UndecidedError`."""
        sides = [side for left, _, right in relations for side in (left, right)]
        roots = sorted(frozenset().union(*map(self.roots_of, sides)), key=self._order.__getitem__)
        steps = self._defined_in(sides)

        def holds(point: Mapping[sympy.Symbol, int]) -> bool:
            values = self._at(point, steps)
            return all(_RELATIONS[name](_value(a, values), _value(b, values)) for a, name, b in relations)

        try:
            claim = Claim({root: box[root] for root in roots})
            for symbol in steps:
                claim.define(symbol, *self._definitions[symbol])
            for relation in relations:
                claim.require(*relation)
            for _ in range(_MOST_FALSE_POINTS):
                if (point := claim.solve()) is None or holds(point):
                    break
                claim.exclude(point)
            return point
        except UndecidedError:
            sizes = [range(box[root][0], box[root][1] + 1) for root in roots]
            if math.prod(map(len, sizes)) > _MOST_TRIED_POINTS:
                raise
            points = (dict(zip(roots, each, strict=True)) for each in itertools.product(*sizes))
            return next(filter(holds, points), None)

    def is_negative(self, dim: Dim, *, in_range: bool = False) -> bool | None:
        """None where it depends."""
        if isinstance(dim, int):
            return dim < 0
        if self.never((dim, "<", 0), in_range=in_range):
            return False
        return self.never((dim, ">=", 0), in_range=in_range) or None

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
        steps, roots = self._defined_in([dim]), self.roots_of(dim)

        return lambda bindings: math.floor(_value(dim, self._at({r: bindings[r] for r in roots}, steps)))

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

    def _new_symbol(self, name: str | None, *, whole: bool = True) -> sympy.Symbol:
        # The same assumptions as onnx-ir's parser makes, or equal names would be unequal symbols.
        assumptions = {"integer": True, "positive": True} if whole else {"real": True}
        symbol = sympy.Symbol(name or f"_s{len(self._order)}", **assumptions)
        self._order[symbol] = len(self._order)
        return symbol

    def _define(self, operation: str, arguments: Dims) -> sympy.Symbol:
        whole = operation in ("equal", "less") or all(isinstance(a, int) or a.is_integer for a in arguments)
        symbol = self._new_symbol(None, whole=whole)
        self._definitions[symbol] = (operation, arguments)
        self._roots_of[symbol] = frozenset().union(*map(self.roots_of, arguments))
        for point in self._points:
            point[symbol] = _OPERATIONS[operation](*(_value(argument, point) for argument in arguments))
        return symbol

    def _at(
        self, roots: Mapping[sympy.Symbol, int], steps: Iterable[sympy.Symbol]
    ) -> dict[sympy.Symbol, Number]:
        point: dict[sympy.Symbol, Number] = dict(roots)
        for symbol in steps:
            operation, arguments = self._definitions[symbol]
            point[symbol] = _OPERATIONS[operation](*(_value(argument, point) for argument in arguments))
        return point

    def _defined_in(self, dims: Iterable[Dim]) -> list[sympy.Symbol]:
        """The defined symbols that these rest on, each after those that it uses."""
        needed: set[sympy.Symbol] = set()
        stack = list(dims)
        while stack:
            for symbol in getattr(stack.pop(), "free_symbols", ()):
                if symbol in self._definitions and symbol not in needed:
                    needed.add(symbol)
                    stack.extend(self._definitions[symbol][1])
        return sorted(needed, key=self._order.__getitem__)

    def _fingerprint(self, dim: Dim) -> tuple[Number, ...]:
        return tuple(_value(dim, point) for point in self._points)


def _rounded(number: Fraction, bits: int) -> Fraction:
    unit = Fraction(2) ** (math.frexp(number)[1] - bits)
    return round(number / unit) * unit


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
    sympy.sign: lambda a: (a > 0) - (a < 0),
}


def _value(dim: Dim, point: Mapping[sympy.Symbol, Number]) -> Number:
    if isinstance(dim, int):
        return dim
    if dim.is_Symbol:
        return point[dim]
    if dim.is_Rational:
        return int(dim.p) if dim.q == 1 else Fraction(int(dim.p), int(dim.q))
    return _FUNCTIONS[dim.func](*(_value(argument, point) for argument in dim.args))
