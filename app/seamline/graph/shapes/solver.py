"""Asking Z3 whether a claim about sizes can hold."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import z3

# Counted in Z3's own steps, so that the answer does not depend on the machine. Most claims take 2,000.
_MOST_STEPS = 500_000
# Z3 does not count every step of nonlinear arithmetic.
_MOST_MILLISECONDS = 5000
# A Z3 context serves one thread at a time.
_LOCK = threading.Lock()

_FORMS = {
    "min": "(ite (< {0} {1}) {0} {1})",
    "max": "(ite (< {0} {1}) {1} {0})",
    "broadcast": "(ite (or (= {0} 0) (= {1} 0)) 0 (ite (< {0} {1}) {1} {0}))",
    "equal": "(ite (= {0} {1}) 1 0)",
    "less": "(ite (< {0} {1}) 1 0)",
    "same": "{0}",
}
# All that Z3 is told of rounding: it moves a number little, and never past an integer that the format holds.
_ROUNDED = (
    "(and (<= (* {2} (abs (- {0} {1}))) (abs {1})) "
    "(=> (<= (abs {1}) {2}) (<= (to_int {1}) {0} (- (to_int (- {1}))))))"
)


class UndecidedError(Exception):
    """Z3 gave up."""


class Claim:
    """Relations among expressions, written in SMT-LIB. Symbols are numbered, since names are users' text."""

    def __init__(self, ranges: Mapping[sympy.Symbol, tuple[int, int]]) -> None:
        self._roots = list(ranges)
        self._names = {root: f"s{number}" for number, root in enumerate(ranges)}
        self._lines = [
            f"(declare-const {name} Int) (assert (<= {self._term(low)} {name} {self._term(high)}))"
            for name, (low, high) in zip(self._names.values(), ranges.values(), strict=True)
        ]

    def define(self, symbol: sympy.Symbol, operation: str, arguments: tuple[Any, ...]) -> None:
        terms = list(map(self._term, arguments))
        name = self._names[symbol] = f"s{len(self._names)}"
        if operation == "round":
            fact = _ROUNDED.format(name, terms[0], 2 ** arguments[1])
        else:
            fact = f"(= {name} {_FORMS[operation].format(*terms)})"
        self._lines.append(f"(declare-const {name} {'Int' if symbol.is_integer else 'Real'}) (assert {fact})")

    def require(self, left: Any, relation: str, right: Any) -> None:
        self._lines.append(f"(assert ({relation} {self._term(left)} {self._term(right)}))")

    def exclude(self, point: Mapping[sympy.Symbol, int]) -> None:
        pairs = (f"(= {self._names[root]} {self._term(value)})" for root, value in point.items())
        self._lines.append(f"(assert (not (and true {' '.join(pairs)})))")

    def solve(self) -> dict[sympy.Symbol, int] | None:
        """Values of the roots at which the claim holds, or None if there are none."""
        with _LOCK:
            outcome, values = _check("\n".join(self._lines), len(self._roots))
        if outcome == "unknown":
            raise UndecidedError
        return dict(zip(self._roots, values, strict=True)) if outcome == "sat" else None

    def _term(self, dim: Any) -> str:
        if isinstance(dim, int) or dim.is_Integer:
            return str(dim) if dim >= 0 else f"(- {-dim})"
        if dim.is_Symbol:
            return self._names[dim]
        if dim.func is sympy.floor:
            return self._floor(dim.args[0])
        if dim.func is sympy.ceiling:
            return f"(- {self._floor(-dim.args[0])})"
        if sympy.denom(dim) != 1:
            above, below = map(self._term, sympy.fraction(dim))
            return f"(ite (= {below} 0) 0 (/ {above} {below}))"
        if dim.is_Pow and dim.exp.is_Integer:
            return f"(* 1 {' '.join([self._term(dim.base)] * int(dim.exp))})"
        if dim.func not in _FUNCTIONS:
            raise UndecidedError
        return _FUNCTIONS[dim.func](*map(self._term, dim.args))

    def _floor(self, dim: sympy.Expr) -> str:
        """Integer division where it will do, which Z3 decides far more often than a mix with reals."""
        above, below = dim.as_numer_denom()
        if not (above.is_integer and below.is_integer):
            return f"(to_int {self._term(dim)})"
        a, b = self._term(above), self._term(below)
        if below.is_Integer:
            return f"(div {a} {b})"
        return f"(let ((a {a}) (b {b})) (ite (> b 0) (div a b) (ite (< b 0) (div (- a) (- b)) 0)))"


_FUNCTIONS: dict[Any, Callable[..., str]] = {
    sympy.Add: lambda *terms: f"(+ {' '.join(terms)})",
    sympy.Mul: lambda *factors: f"(* {' '.join(factors)})",
    sympy.Min: lambda *items: functools.reduce(_FORMS["min"].format, items),
    sympy.Max: lambda *items: functools.reduce(_FORMS["max"].format, items),
    sympy.Mod: "(ite (= {1} 0) 0 (- {0} (* {1} (to_int (/ {0} {1})))))".format,
    sympy.Abs: "(abs {})".format,
}


@functools.cache
def _context() -> Any:
    return z3.Context()


@functools.lru_cache(maxsize=8192)
def _check(text: str, roots: int) -> tuple[str, tuple[int, ...]]:
    """Each rewrite is followed by a new analysis, which asks most of the same questions again."""
    solver = z3.SimpleSolver(ctx=_context())
    solver.set(rlimit=_MOST_STEPS, timeout=_MOST_MILLISECONDS, ctrl_c=False)
    solver.from_string(text)
    if (outcome := str(solver.check())) != "sat":
        return outcome, ()
    model = solver.model()
    symbols = (z3.Int(f"s{number}", _context()) for number in range(roots))
    return outcome, tuple(model.eval(symbol, model_completion=True).as_long() for symbol in symbols)
