"""What the reference's runs cannot vouch for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from seamline.pipeline.comparison.difference import is_float

# With more NaN than this beside each finite value, an output is mostly unchecked.
_MOST_NAN_PER_VALUE = 3


@dataclass(frozen=True)
class Gap:
    text: str
    is_decisive: bool = False
    """Whether it keeps the verdict from being `passed`."""


@dataclass(frozen=True)
class Census:
    """The elements of one output."""

    size: int
    finite: int
    nan: int

    @classmethod
    def of(cls, value: Any) -> Census:
        size = finite = nan = 0
        for array in _arrays(value):
            size += array.size
            own = int(np.isfinite(array).sum()) if is_float(array) else array.size
            finite += own
            nan += int(np.isnan(array).sum()) if own < array.size else 0
        return cls(size, finite, nan)

    @property
    def is_telling(self) -> bool:
        """NaN equals NaN, whatever went wrong. An infinity beside finite values is a mask, and is meant."""
        return not self.size or (self.finite > 0 and self.nan <= _MOST_NAN_PER_VALUE * self.finite)


def _arrays(value: Any) -> Iterator[np.ndarray]:
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, Mapping):
        yield np.array(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from _arrays(item)


def unchecked_values(case: str, outputs: Mapping[str, Any], *, is_end: bool) -> Gap | None:
    """The worst that NaN and infinity hide in one run."""
    counts = {name: Census.of(value) for name, value in outputs.items()}
    hidden = [name for name, census in counts.items() if census.nan or not census.is_telling]
    if not hidden:
        return None
    name = min(hidden, key=lambda name: counts[name].is_telling)
    census = counts[name]
    return Gap(
        f"On the input '{case}', the uploaded model gives NaN or infinity for "
        f"{census.size - census.finite:,} of the {census.size:,} values of '{name}'. "
        "Send samples on which it gives finite values.",
        is_decisive=is_end and not census.is_telling,
    )
