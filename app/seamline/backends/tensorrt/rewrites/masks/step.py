"""One node, seen through the facts of its operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from seamline.backends.tensorrt.rewrites.masks.facts import Extent, Facts, Mark, Size, weakest
from seamline.graph.draft import known, require


@dataclass(frozen=True)
class Step:
    node: ir.Node
    operands: Sequence[Facts | None]
    opset: int

    def __getitem__(self, position: int) -> Facts:
        return known(self.optional(position))

    def optional(self, position: int) -> Facts | None:
        return self.operands[position] if position < len(self.operands) else None

    @property
    def given(self) -> list[Facts]:
        return [operand for operand in self.operands if operand is not None]

    @property
    def mark(self) -> Mark:
        return weakest(operand.mark for operand in self.given)

    def integer(self, name: str, default: int) -> int:
        return self.node.attributes.get_int(name, default)

    def integers(self, name: str, position: int) -> list[int] | None:
        """An argument that is an attribute in old opsets and an input in new ones. It must be constant."""
        if name in self.node.attributes:
            return list(self.node.attributes[name].as_ints())
        if (operand := self.optional(position)) is None:
            return None
        entries = operand.vector()
        numbers = [entry for entry in entries if isinstance(entry, int)]
        require(len(numbers) == len(entries))
        return numbers

    def extents(self, position: int) -> list[Extent]:
        """The contents of an operand that gives a shape."""
        result: list[Extent] = []
        for entry in self[position].vector():
            require(entry is Mark.COUNT or weakest([entry]) is Mark.FIXED)
            result.append(entry if isinstance(entry, int | Size) or entry is Mark.COUNT else Size())
        return result

    def require_fixed(self, start: int) -> None:
        """The operands from `start` on are parameters, on which the mask has no effect."""
        for operand in self.operands[start:]:
            require(operand is None or (operand.mark is Mark.FIXED and operand.row_axis is None))
