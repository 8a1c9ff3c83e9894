"""Sequences that only carry tensors from a split or a list to a constant index or a concatenation."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from seamline.graph.draft import Draft, known, operands, require
from seamline.graph.rewrite import Rule
from seamline.graph.simplify.constants import constant_of


def _items(sequence: ir.Value) -> list[ir.Value]:
    """The tensors of a sequence that was listed, or appended to, in this graph."""
    appended = []
    node = known(sequence.producer())
    while (node.domain, node.op_type) == ("", "SequenceInsert"):
        (earlier, item), _ = operands(node, 2, 0)
        appended.append(item)
        node = known(earlier.producer())
    require(node.domain == "" and node.op_type in ("SequenceConstruct", "SequenceEmpty"))
    return [*map(known, node.inputs), *reversed(appended)]


def _at(node: ir.Node, draft: Draft) -> None:
    (sequence, position), _ = operands(node, 2, 0)
    require(known(constant_of(position)).size == 1)
    index, source = int(known(constant_of(position)).numpy().item()), known(sequence.producer())
    if (source.domain, source.op_type) == ("", "SplitToSequence"):
        draft.replace(node, _piece(draft, source, index))
        return
    items = _items(sequence)
    require(-len(items) <= index < len(items))
    draft.replace(node, items[index])


def _piece(draft: Draft, split: ir.Node, index: int) -> ir.Value:
    (whole,), (lengths,) = operands(split, 1, 1)
    axis = split.attributes.get_int("axis", 0)
    if lengths is None:
        position = draft.constant([index] if split.attributes.get_int("keepdims", 1) else index)
        return draft.op("Gather", whole, position, axis=axis)
    one_length = len(known(lengths.shape)) == 0
    lengths = draft.cast(lengths, ir.DataType.INT64)
    if one_length:
        # The last piece may be shorter, so counting from the end would need the whole length.
        require(index >= 0)
        start, end = (draft.op("Mul", lengths, draft.constant([count])) for count in (index, index + 1))
    else:
        before = draft.op("Slice", lengths, starts=[0], ends=[index])
        start = draft.op("ReduceSum", before) if index else draft.constant([0])
        end = draft.op("Add", start, draft.op("Gather", lengths, draft.constant([index])))
    return draft.op("Slice", whole, start, end, axes=[axis])


def _concat(node: ir.Node, draft: Draft) -> None:
    items, axis = _items(known(node.inputs[0])), known(node.attributes.get_int("axis"))
    require(items)
    if node.attributes.get_int("new_axis", 0):
        items = [draft.op("Unsqueeze", item, axes=[axis]) for item in items]
    draft.replace(node, draft.op("Concat", *items, axis=axis))


_READERS: dict[str, Callable[[ir.Node, Draft], None]] = {"SequenceAt": _at, "ConcatFromSequence": _concat}

# Always: no engine holds a sequence, and shapes are easier to follow without one.
UNPACK_SEQUENCE = Rule.by_operator(
    "unpack_sequence", "Tensors no longer pass through a sequence.", ("always",), _READERS
)
