"""Holding inference to what real runs showed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import TypeAlias

import onnx_ir as ir
import sympy

from seamline.graph.shapes.rules import Fresh, Sketch
from seamline.graph.shapes.symbols import Dim, Symbols


@dataclass(frozen=True)
class Observation:
    """What one run of the model showed, by tensor name."""

    shapes: Mapping[str, tuple[int, ...]]
    contents: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    dtypes: Mapping[str, ir.DataType] = field(default_factory=dict)


Observations: TypeAlias = Sequence[Observation]


class ObservedRuns:
    def __init__(self, observations: Observations, symbols: Symbols) -> None:
        self.observations = observations
        self.bindings: list[dict[sympy.Symbol, int]] = [{} for _ in observations]
        """For each run, the values that the roots had."""
        self._symbols = symbols
        self._evaluators: dict[Dim, Callable[[Mapping[sympy.Symbol, int]], int]] = {}

    def type_of(self, name: str) -> ir.TensorType | None:
        return next(
            (ir.TensorType(run.dtypes[name]) for run in self.observations if name in run.dtypes), None
        )

    def bind_shape(self, name: str, dims: Sequence[Dim]) -> None:
        for run, bindings in zip(self.observations, self.bindings, strict=True):
            self._bind(bindings, dims, run.shapes.get(name, ()))

    def bind_contents(self, name: str, items: Sequence[Dim]) -> None:
        for run, bindings in zip(self.observations, self.bindings, strict=True):
            self._bind(bindings, items, run.contents.get(name, ()))

    def correct(self, name: str, sketch: Sketch, *, by_data: bool) -> Sketch:
        """Drop what the runs contradict, and fill in the rank. No number of runs proves a size."""
        runs = [
            (run.shapes[name], b)
            for run, b in zip(self.observations, self.bindings, strict=True)
            if name in run.shapes
        ]
        ranks = {len(shape) for shape, _ in runs}
        if len(ranks) != 1:
            return None if ranks else sketch
        rank = ranks.pop()
        if sketch is None or len(sketch) != rank:
            sketch = [Fresh() for _ in range(rank)]
        result: list[Dim | Fresh] = []
        for axis, dim in enumerate(sketch):
            seen = [(shape[axis], bindings) for shape, bindings in runs]
            if not isinstance(dim, Fresh) and not all(self._agrees(dim, *run) for run in seen):
                dim = Fresh()
            if isinstance(dim, Fresh) and dim.limit is None:
                constant = not by_data and len(runs) > 1 and len({size for size, _ in seen}) == 1
                estimate = seen[0][0] if constant else self._fit(seen, not by_data)
                dim = dim if estimate is None and dim.estimate is None else Fresh(estimate=estimate)
            result.append(dim)
        return result

    def _agrees(self, dim: Dim, size: int, bindings: dict[sympy.Symbol, int]) -> bool:
        if isinstance(dim, int):
            return dim == size
        if dim in self._symbols.roots:
            return bindings.setdefault(dim, size) == size
        if not all(root in bindings for root in self._symbols.roots_of(dim)):
            return True
        if dim not in self._evaluators:
            self._evaluators[dim] = self._symbols.evaluator(dim)
        return self._evaluators[dim](bindings) == size

    def _fit(self, seen: Sequence[tuple[int, Mapping[sympy.Symbol, int]]], from_shapes: bool) -> Dim | None:
        """A straight line through three or more distinct sizes, so that related sizes get related ranges."""
        for symbol in seen[0][1] if len({size for size, _ in seen}) > 2 else ():
            if self._symbols.roots[symbol].is_data == from_shapes or not all(symbol in b for _, b in seen):
                continue
            points = sorted({(bindings[symbol], size) for size, bindings in seen})
            (x0, y0), (x1, y1) = points[0], points[-1]
            slope = Fraction(y1 - y0, x1 - x0) if x1 > x0 else Fraction(0)
            if slope > 0 and all(y0 + slope * (x - x0) == y for x, y in points):
                return sympy.ceiling(sympy.Rational(slope) * symbol + sympy.Rational(y0 - slope * x0))
        return None

    def _bind(self, bindings: dict[sympy.Symbol, int], items: Sequence[Dim], numbers: Sequence[int]) -> None:
        for item, number in zip(items, numbers, strict=False):
            if item in self._symbols.roots:
                bindings.setdefault(item, number)
