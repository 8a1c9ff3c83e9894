"""Cosine, SNR and top-1 agreement: how close a result is as a whole. docs/verification.md defines them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from seamline.comparison.difference import is_float
from seamline.schema.accuracy import Accuracy, AccuracyLimits, OutputAccuracy

DEFAULT_FOR_FLOATS = AccuracyLimits(min_cosine=0.99, min_snr_db=15)
DEFAULT_FOR_LABELS = AccuracyLimits(min_top1_agreement=0.9)
SHORTEST_ROW = 16
"""Fewer values have no cosine of their own worth taking: two always give 1 or -1."""

_MOST_DB = 200.0
# An element this many times the lower quartile is a fill value, like a mask's -1e9, and no signal.
_FILL = 1e3
_SAMPLED = 4096
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Tally:
    """Sums over results of one tensor. Add tallies to measure many cases without keeping them."""

    rows: int = 0
    cosines: float = 0.0
    signal: float = 0.0
    noise: float = 0.0
    answers: int = 0
    agreed: int = 0
    unlike: int = 0
    """Results of another shape or type, or with NaN or infinity in other places."""
    # Rows that are too short, or constant, make one vector together: its size, sums and sums of products.
    pooled_rows: int = 0
    pooled: int = 0
    a: float = 0.0
    e: float = 0.0
    aa: float = 0.0
    ee: float = 0.0
    ae: float = 0.0

    def __add__(self, other: Tally) -> Tally:
        return Tally(*(x + y for x, y in zip(astuple(self), astuple(other), strict=True)))

    @property
    def has_floats(self) -> bool:
        return bool(self.rows or self.pooled)

    @property
    def cosine(self) -> float | None:
        if not self.has_floats:
            return None
        aa, ee, ae = self._pooled_products()
        pooled = ae / math.sqrt(aa * ee) if aa > 0 and ee > 0 else float(self.aa == self.ee)
        mean = (self.cosines + pooled * self.pooled_rows) / (self.rows + self.pooled_rows)
        return max(-1.0, min(1.0, mean))

    @property
    def snr_db(self) -> float | None:
        if not self.has_floats:
            return None
        if not self.noise:
            return _MOST_DB
        ratio = (self.signal + self._pooled_products()[1]) / self.noise
        return max(-_MOST_DB, min(_MOST_DB, 10 * math.log10(ratio))) if ratio > 0 else -_MOST_DB

    @property
    def top1_agreement(self) -> float | None:
        return self.agreed / self.answers if self.answers else None

    def excess(self, limits: AccuracyLimits) -> float:
        """The size of the error as a multiple of what the tightest limit allows: up to 1 passes."""
        return max(self._excesses(limits))

    def is_explained_by(self, noise: Tally, limits: AccuracyLimits, factor: float) -> bool:
        """Whether each figure that misses its limit has at most `factor` times the error of `noise`'s."""
        pairs = zip(self._excesses(limits), noise._excesses(limits), strict=True)
        return all(own <= max(1, factor * other) for own, other in pairs)

    def _excesses(self, limits: AccuracyLimits) -> tuple[float, ...]:
        by_cosine = by_snr = by_agreement = 0.0
        if limits.min_cosine is not None and (cosine := self.cosine) is not None:
            by_cosine = math.sqrt(_ratio(1 - cosine, 1 - limits.min_cosine))
        if limits.min_snr_db is not None and (snr := self.snr_db) is not None:
            by_snr = 10 ** ((limits.min_snr_db - snr) / 20)
        if limits.min_top1_agreement is not None and (agreement := self.top1_agreement) is not None:
            by_agreement = _ratio(1 - agreement, 1 - limits.min_top1_agreement)
        return math.inf if self.unlike else 0.0, by_cosine, by_snr, by_agreement

    def figures(self, tensor: str, limits: AccuracyLimits | None = None) -> OutputAccuracy:
        return OutputAccuracy(
            tensor=tensor,
            cosine=self.cosine,
            snr_db=self.snr_db,
            top1_agreement=self.top1_agreement,
            unlike=self.unlike,
            limits=limits,
            outcome=None if limits is None else "passed" if self.excess(limits) <= 1 else "failed",
        )

    def _pooled_products(self) -> tuple[float, float, float]:
        """About the means; or about 0, where there are too few values for a mean or they do not vary."""
        if self.pooled >= SHORTEST_ROW and (ee := self.ee - self.e**2 / self.pooled) > 1e-12 * self.ee:
            return self.aa - self.a**2 / self.pooled, ee, self.ae - self.a * self.e / self.pooled
        return self.aa, self.ee, self.ae


def _ratio(error: float, allowed: float) -> float:
    # 1 - 0.9 is less than 1 / 10 in floating point.
    return error / (allowed + 1e-12)


def limits_for(accuracy: Accuracy | None, output: str, found: Tally) -> AccuracyLimits:
    default = DEFAULT_FOR_FLOATS if found.has_floats else DEFAULT_FOR_LABELS
    return given_limits(accuracy, output, found) or default


def given_limits(accuracy: Accuracy | None, output: str, found: Tally) -> AccuracyLimits | None:
    """The output's own limits, or else those for all outputs.

    Integers and text have only an agreement, so other limits are not theirs.
    """
    for given in (accuracy.outputs.get(output), accuracy) if accuracy else ():
        if given is None:
            continue
        limits = AccuracyLimits(**{name: getattr(given, name) for name in AccuracyLimits.model_fields})
        if (limits.min_top1_agreement is not None and found.answers) or (
            found.has_floats and (limits.min_cosine, limits.min_snr_db) != (None, None)
        ):
            return limits
    return None


def total(tallies: Iterable[Tally]) -> Tally:
    return sum(tallies, Tally())


def tally(actual: Any, expected: Any) -> Tally:
    """Of one result. Takes what ONNX Runtime gives: arrays, sequences, maps and None."""
    if isinstance(expected, Mapping) and isinstance(actual, Mapping) and actual.keys() == expected.keys():
        actual, expected = np.array([actual[key] for key in expected]), np.array(list(expected.values()))
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        return total(map(tally, actual, expected))
    if not (isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)):
        return Tally(unlike=int(actual is not None or expected is not None))
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return Tally(unlike=1)
    if not expected.size:
        return Tally()
    if not is_float(expected) or expected.dtype.kind == "c":
        return Tally(answers=expected.size, agreed=int(np.sum(actual == expected)))
    width = expected.shape[-1] if expected.ndim else 1
    count = len(expected) if expected.ndim > 1 else 1
    actual, expected = actual.reshape(count, -1), expected.reshape(count, -1)
    ceiling, step = _ceiling(expected), max(1, _CHUNK // expected.shape[1])
    with np.errstate(all="ignore"):
        return total(
            _rows(actual[at : at + step], expected[at : at + step], width, ceiling)
            for at in range(0, count, step)
        )


def _ceiling(expected: np.ndarray) -> float:
    some = np.abs(expected.flat[:: expected.size // _SAMPLED | 1].astype(np.float64))
    some = some[np.isfinite(some) & (some > 0)]
    return _FILL * max(1.0, float(np.quantile(some, 0.25))) if some.size else _FILL


def _rows(actual: np.ndarray, expected: np.ndarray, width: int, ceiling: float) -> Tally:
    a, e = actual.astype(np.float64), expected.astype(np.float64)
    same = a.reshape(-1, width).argmax(1) == e.reshape(-1, width).argmax(1) if width > 1 else np.zeros(0)
    found = Tally(answers=same.size, agreed=int(same.sum()))
    sizes, kept = np.full(len(e), e.shape[1]), None
    if not (-ceiling <= e.min() <= e.max() <= ceiling and np.isfinite(a.sum())):
        finite = np.isfinite(e) & np.isfinite(a)
        if not np.array_equal(a[~finite], e[~finite], equal_nan=True):
            return Tally(unlike=1)
        kept = finite & ~((np.abs(e) > ceiling) & (np.abs(a - e) <= 1e-2 * np.abs(e)))
        a, e, sizes = np.where(kept, a, 0), np.where(kept, e, 0), kept.sum(1)
    found += Tally(noise=float(_dot(error := a - e, error).sum()))
    mean_a, mean_e = (each.sum(1) / np.maximum(sizes, 1) for each in (a, e))
    for each, mean in ((a, mean_a), (e, mean_e)):
        np.subtract(each, mean[:, None], out=each, where=True if kept is None else kept)
    aa, ee, ae = _dot(a, a), _dot(e, e), _dot(a, e)
    own = (sizes >= SHORTEST_ROW) & (ee > 1e-12 * sizes * mean_e**2)
    cosines = np.where(aa > 0, ae / np.sqrt(aa) / np.sqrt(ee), 0)
    rest = ~own & (sizes > 0)
    return found + Tally(
        rows=int(own.sum()),
        cosines=float(cosines[own].sum()),
        signal=float(ee[own].sum()),
        pooled_rows=int(rest.sum()),
        pooled=int(sizes[rest].sum()),
        a=float((sizes * mean_a)[rest].sum()),
        e=float((sizes * mean_e)[rest].sum()),
        aa=float((aa + sizes * mean_a**2)[rest].sum()),
        ee=float((ee + sizes * mean_e**2)[rest].sum()),
        ae=float((ae + sizes * mean_a * mean_e)[rest].sum()),
    )


def _dot(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    products: np.ndarray = np.einsum("ij,ij->i", x, y)
    return products
