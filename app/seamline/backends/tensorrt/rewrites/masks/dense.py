"""The nodes that stand in for a selection once it has a row for every element of the mask."""

from __future__ import annotations

from functools import cached_property

import onnx_ir as ir

from seamline.backends.tensorrt.rewrites.masks.facts import Coordinate, Facts, extents
from seamline.graph.draft import Draft, known, require

_TYPES = ir.DataType
# ONNX Runtime and TensorRT both have Where and Pad for these.
_SELECTABLE = (_TYPES.FLOAT, _TYPES.FLOAT16, _TYPES.DOUBLE, _TYPES.INT32, _TYPES.INT64)


class Dense:
    """Flatten is preferred to Reshape throughout, since Reshape reads an extent of 0 as "copy"."""

    def __init__(self, mask: ir.Value, draft: Draft) -> None:
        self._mask = mask
        self._draft = draft
        self.shape = extents(mask)
        self.rank = len(self.shape)
        require(self.rank > 0)

    @cached_property
    def coordinates(self) -> ir.Value:
        """What NonZero would give if every element were selected."""
        draft = self._draft
        shape = draft.op("Shape", self._mask)
        lines = []
        for axis in range(self.rank):
            length = draft.op("Gather", shape, draft.constant(axis))
            line = draft.op("Range", draft.constant(0), length, draft.constant(1))
            grid = draft.op("Expand", self._align(line, axis, self.rank), shape)
            lines.append(draft.op("Flatten", grid, axis=0))
        return draft.op("Concat", *lines, axis=0)

    def covers(self, data: Facts, indices: Facts) -> bool:
        """Whether the indices are the mask's own coordinates, into a tensor that begins with its shape."""
        own = [Coordinate(axis) for axis in range(self.rank)]
        return indices.rank == 2 and indices.components() == own and data.shape[: self.rank] == self.shape

    def rows(self, value: ir.Value, rank: int) -> ir.Value:
        """Merge the mask's axes of a tensor that has at most one more."""
        if self.rank == 1:
            return value
        matrix = self._draft.op("Flatten", value, axis=self.rank)
        return matrix if rank > self.rank else self._draft.op("Squeeze", matrix, axes=[1])

    def guard(self, value: ir.Value, facts: Facts, harmless: ir.Value) -> ir.Value:
        """`value` in the selected rows, and `harmless` in the others."""
        selected = self._align(self._selected_rows, known(facts.row_axis), facts.rank)
        return self._draft.op("Where", selected, value, harmless)

    def deal(self, source: ir.Value, cut: ir.Node) -> ir.Value:
        """The first entry of `source` in the first selected row, the second in the second, and so on."""
        require(cut.outputs[0].dtype in _SELECTABLE)
        draft = self._draft
        counts = draft.op("CumSum", draft.cast(self._selected_rows, _TYPES.INT64), draft.constant(0))
        # Rows before the first selected one read a spare entry, since the source may be empty.
        return draft.op("Gather", draft.op("Pad", source, pads=[1, 0]), counts)

    def scatter(self, node: ir.Node, inputs: list[ir.Value], data: Facts, indices: Facts) -> ir.Value:
        """The result of a ScatterND that writes only the selected rows."""
        require(node.outputs[0].dtype in _SELECTABLE)
        draft = self._draft
        keeps_zeros = draft.opset >= 14
        reshapes = keeps_zeros or all(isinstance(extent, int) and extent for extent in data.shape)
        reduction = node.attributes.get_string("reduction", "none")
        if not (
            reduction in ("none", "add", "mul")
            and self.covers(data, indices)
            and (reshapes or self.rank == 1)
        ):
            return self._scatter_aside(node, inputs, data, indices)
        base, _, updates = inputs
        if self.rank > 1:
            updates = draft.op(
                "Reshape", updates, draft.op("Shape", base), **{"allowzero": 1} if keeps_zeros else {}
            )
        if reduction != "none":
            updates = draft.op(reduction.capitalize(), base, updates)
        condition = self._selected
        if data.rank > self.rank:
            condition = draft.op("Unsqueeze", condition, axes=list(range(self.rank, data.rank)))
        return draft.op("Where", condition, updates, base)

    def _scatter_aside(self, node: ir.Node, inputs: list[ir.Value], data: Facts, indices: Facts) -> ir.Value:
        """Send the other rows to a spare slice, which is cut off again."""
        draft = self._draft
        base, places, updates = inputs
        components = indices.components()
        # A coordinate is never negative, so a longer axis does not change what it points at.
        axis = known(next((i for i, entry in enumerate(components) if isinstance(entry, Coordinate)), None))
        unit = [int(each == axis) for each in range(data.rank)]
        length = draft.op("Gather", draft.op("Shape", base), draft.constant(axis))
        spare = draft.op("Mul", length, draft.constant(unit[: len(components)]))
        padded = draft.op("Pad", base, pads=[0] * data.rank + unit)
        (written,) = draft.copy(node, [padded, self.guard(places, indices, spare), updates])
        return draft.op("Slice", written, starts=[0], ends=[-1], axes=[axis])

    @cached_property
    def _selected(self) -> ir.Value:
        return self._draft.cast(self._mask, _TYPES.BOOL)

    @cached_property
    def _selected_rows(self) -> ir.Value:
        return self.rows(self._selected, self.rank)

    def _align(self, vector: ir.Value, axis: int, rank: int) -> ir.Value:
        others = [each for each in range(rank) if each != axis]
        return self._draft.op("Unsqueeze", vector, axes=others) if others else vector
