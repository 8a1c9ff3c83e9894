"""The shapes of the tensors inside sequences."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import onnx_ir as ir

from seamline.graph.shapes.contents import Operands, UnknownError, floor_divide
from seamline.graph.shapes.rules import Fresh, Sketch
from seamline.graph.shapes.symbols import Dim, Symbols

_Shape = tuple["Dim | Fresh", ...]


@dataclass(frozen=True)
class _Elements:
    shapes: tuple[_Shape, ...]
    """Every element has one of these."""
    in_order: bool = False
    """There is one shape for each element, at its position."""


class Sequences:
    def __init__(self) -> None:
        self._elements: dict[ir.Value | None, _Elements] = {}

    def infer(self, o: Operands) -> list[Sketch] | None:
        """Notes what a node puts into a sequence, and sketches what it takes out. None for other nodes."""
        node = o.node
        if node.domain or "Sequence" not in node.op_type:
            return None
        self._elements.pop(node.outputs[0], None)
        try:
            if node.op_type == "SequenceAt":
                return [_merge(o.symbols, self._candidates(o))]
            if node.op_type == "ConcatFromSequence":
                return [self._joined(o)]
            self._elements[node.outputs[0]] = self._made(o)
        except (UnknownError, KeyError, IndexError):
            pass
        return None

    def mixes_ranks(self, sequence: ir.Value) -> bool:
        elements = self._elements.get(sequence)
        return elements is not None and len(set(map(len, elements.shapes))) > 1

    def _made(self, o: Operands) -> _Elements:
        match o.node.op_type:
            case "SequenceEmpty" | "SequenceConstruct":
                return _Elements(tuple(map(o.shape, range(len(o.shapes)))), in_order=True)
            case "SequenceInsert":
                before = self._elements[o.node.inputs[0]]
                return _Elements((*before.shapes, o.shape(1)), before.in_order and not o.has(2))
            case "SequenceErase":
                return _Elements(self._elements[o.node.inputs[0]].shapes)
            case "SplitToSequence":
                return _split(o)
        raise UnknownError

    def _candidates(self, o: Operands) -> tuple[_Shape, ...]:
        elements, position = self._elements[o.node.inputs[0]], o.contents[1]
        if elements.in_order and position is not None and isinstance(position.flat[0], int):
            return (elements.shapes[position.flat[0]],)
        return elements.shapes

    def _joined(self, o: Operands) -> Sketch:
        elements = self._elements[o.node.inputs[0]]
        if (merged := _merge(o.symbols, elements.shapes)) is None:
            return None
        dims, stacks = list(merged), o.attribute("new_axis", 0)
        axis = range(len(dims) + stacks)[o.attribute("axis", 0)]
        sizes: list[Dim] = [1 if stacks else shape[axis] for shape in elements.shapes]
        known = elements.in_order and not any(isinstance(size, Fresh) for size in sizes)
        dims[axis : axis + 1 - stacks] = [sum(sizes) if known else Fresh()]
        return dims


def _split(o: Operands) -> _Elements:
    source = o.shape(0)
    axis = range(len(source))[o.attribute("axis", 0)]
    whole, in_order = source[axis], False
    sizes: list[_Shape] = [(Fresh(whole),)]
    if not o.has(1):
        sizes = [(1,) if o.attribute("keepdims", 1) else ()]
    elif (split := o.contents[1]) is not None and split.ndim:
        sizes, in_order = [(size,) for size in split.flat], True
    elif split is not None:
        chunk = split.flat[0]
        # The last chunk holds what is left.
        even = o.symbols.never((whole, "distinct", chunk * floor_divide(whole, chunk)))
        sizes = [(chunk if even else Fresh(o.symbols.apply("min", chunk, whole)),)]
    return _Elements(tuple((*source[:axis], *size, *source[axis + 1 :]) for size in sizes), in_order)


def _merge(symbols: Symbols, shapes: tuple[_Shape, ...]) -> Sketch:
    if len(set(map(len, shapes))) != 1:
        return None
    dims: list[Dim | Fresh] = []
    for column in zip(*shapes, strict=True):
        if len(set(column)) == 1 and not isinstance(column[0], Fresh):
            dims.append(column[0])
        else:
            limits = (dim.limit if isinstance(dim, Fresh) else dim for dim in column)
            dims.append(Fresh(functools.reduce(functools.partial(symbols.apply, "max"), limits)))
    return dims
