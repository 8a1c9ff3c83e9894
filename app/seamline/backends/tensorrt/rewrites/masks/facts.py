"""What is provable about a tensor that is computed from the elements a mask selects.

Such a tensor has at most one axis with a row per selected element. If each row of the result depends only
on its own element, and neither on how many were selected nor on its place among them, then selecting more
elements adds rows and changes none.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from seamline.graph.draft import known, require
from seamline.graph.simplify.constants import constant_of

LONGEST_TRACKED = 64


class Mark(enum.Enum):
    FIXED = "the same whatever the mask selects"
    OWN = "depends only on the element that its row stands for"
    COUNT = "the number of selected elements"
    PLACE = "the number of its own row"
    TAINTED = "may depend on the other selected elements"


@dataclass(frozen=True)
class Size:
    """An extent that is independent of the mask. Equal keys mean equal extents."""

    key: object = field(default_factory=object)


@dataclass(frozen=True)
class Coordinate:
    """Where the row's element lies on one axis of the mask."""

    axis: int


Extent = int | Size | Mark
"""The only mark among extents is COUNT."""
Entry = int | Size | Mark | Coordinate


@dataclass(frozen=True, eq=False)
class Facts:
    shape: tuple[Extent, ...]
    entries: npt.NDArray[Any]
    """An `Entry` per element, with extent 1 on each axis along which the same is known of all."""

    def __post_init__(self) -> None:
        require(self.shape.count(Mark.COUNT) <= 1)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def row_axis(self) -> int | None:
        return self.shape.index(Mark.COUNT) if Mark.COUNT in self.shape else None

    @property
    def mark(self) -> Mark:
        return weakest(self.entries.flat)

    def other_axis(self, axis: int) -> int:
        """`axis` counted from the front. An operator that works along the rows would mix them."""
        require(-self.rank <= axis < self.rank and axis % self.rank != self.row_axis)
        return axis % self.rank

    def vector(self) -> list[Entry]:
        """The entries of a scalar, or of a short vector of known length."""
        length = self.shape[0] if self.shape else 1
        require(self.rank <= 1 and isinstance(length, int) and length <= LONGEST_TRACKED)
        assert isinstance(length, int)
        return list(np.broadcast_to(self.entries, (length,)))

    def components(self) -> list[Entry]:
        """What is known of each position on the last axis, which holds the tuples of an index tensor."""
        length = self.shape[-1] if self.shape else None
        require(isinstance(length, int) and length <= LONGEST_TRACKED and self.entries.size)
        assert isinstance(length, int)
        entries = np.broadcast_to(self.entries, (*self.entries.shape[:-1], length))
        columns = [set(entries[..., index].flat) for index in range(length)]
        return [column.pop() if len(column) == 1 else weakest(column) for column in columns]


def uniform(shape: Sequence[Extent], entry: Entry) -> Facts:
    return Facts(tuple(shape), np.full((1,) * len(shape), entry, dtype=object))


def weakest(entries: Iterable[Entry]) -> Mark:
    """What holds for any function of these entries: FIXED, OWN or TAINTED."""
    distinct = set(entries)
    if distinct & {Mark.COUNT, Mark.PLACE, Mark.TAINTED}:
        return Mark.TAINTED
    own = any(entry is Mark.OWN or isinstance(entry, Coordinate) for entry in distinct)
    return Mark.OWN if own else Mark.FIXED


def extents(value: ir.Value) -> tuple[Extent, ...]:
    return tuple(
        dim if isinstance(dim, int) else Size((value, axis) if dim.value is None else dim.value)
        for axis, dim in enumerate(known(value.shape))
    )


def independent(value: ir.Value) -> Facts:
    """The facts of a tensor that no selection feeds."""
    shape = extents(value)
    tensor = constant_of(value)
    if tensor is not None and tensor.size <= LONGEST_TRACKED and _counts(tensor.dtype):
        return Facts(shape, tensor.numpy().astype(np.int64).astype(object))
    return uniform(shape, Mark.FIXED)


def broadcast(shapes: Sequence[Sequence[Extent]]) -> tuple[Extent, ...]:
    result: list[Extent] = []
    for back in range(max(map(len, shapes)), 0, -1):
        met = {shape[-back] for shape in shapes if len(shape) >= back} - {1}
        # Rows that meet anything but rows are paired with it by their place.
        require(Mark.COUNT not in met or len(met) == 1)
        numbers = [extent for extent in met if isinstance(extent, int)]
        result.append(min(numbers) if numbers else Size() if len(met) > 1 else next(iter(met), 1))
    return tuple(result)


def _counts(dtype: ir.DataType) -> bool:
    return dtype in (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL)
