"""ONNX Runtime's own attention operators as matrix products and a softmax."""

from __future__ import annotations

import math
from collections.abc import Callable

import onnx_ir as ir

from seamline.graph.draft import Draft, fixed_extent, known, operands, require
from seamline.graph.rewrite import Rule

_INT32 = ir.DataType.INT32


def _packed(node: ir.Node, draft: Draft) -> None:
    (x, weight), (bias, mask, past, attention_bias, past_length) = operands(node, 2, 5)
    require(past is None and past_length is None and not node.attributes.get_int("do_rotary", 0))
    widths = list(node.attributes.get_ints("qkv_hidden_sizes") or [fixed_extent(weight, -1) // 3] * 3)
    require(len(widths) == 3)
    projected = draft.op("MatMul", x, weight)
    projected = projected if bias is None else draft.op("Add", projected, bias)
    parts = draft.multi("Split", 3, projected, axis=2, split=widths)
    query, key, value = (_heads(node, draft, part, width) for part, width in zip(parts, widths, strict=True))
    weights = _weights(node, draft, query, key, widths[0], mask, attention_bias)
    draft.replace(node, _merge(draft, weights, value, widths[2]))


def _multi_head(node: ir.Node, draft: Draft) -> None:
    given, (bias, mask, attention_bias, past_key, past_value, *shared_buffer) = operands(node, 3, 7)
    require(not any(shared_buffer) and all(len(known(each.shape)) == 3 for each in given))
    widths = [fixed_extent(each, -1) for each in given]
    if bias is not None:
        biases = draft.multi("Split", 3, bias, axis=0, split=widths)
        given = [draft.op("Add", each, part) for each, part in zip(given, biases, strict=True)]
    query, key, value = (_heads(node, draft, each, width) for each, width in zip(given, widths, strict=True))
    if past_key is not None:
        # Without both present outputs ONNX Runtime does not read the past.
        require(len(node.outputs) >= 3 and node.outputs[1].name and node.outputs[2].name)
        key = draft.op("Concat", past_key, key, axis=2)
        value = draft.op("Concat", known(past_value), value, axis=2)
    elif node.attributes.get_int("unidirectional", 0):
        # Where the lengths differ, ONNX Runtime's kernels disagree on how to align the two.
        lengths = {known(known(each).shape)[1] for each in node.inputs[:2]}
        require(
            node.inputs[0] is node.inputs[1] or (len(lengths) == 1 and ir.SymbolicDim(None) not in lengths)
        )
    weights = _weights(node, draft, query, key, widths[0], mask, attention_bias)
    draft.replace(node, _merge(draft, weights, value, widths[2]), key, value)


def _head_count(node: ir.Node, width: int) -> int:
    heads = node.attributes.get_int("num_heads", 0)
    require(0 < heads <= width and width % heads == 0)
    return heads


def _heads(node: ir.Node, draft: Draft, x: ir.Value, width: int) -> ir.Value:
    """[batch, length, width] as [batch, head, length, width of a head]."""
    heads = _head_count(node, width)
    return draft.op(
        "Transpose", draft.op("Reshape", x, shape=[0, 0, heads, width // heads]), perm=[0, 2, 1, 3]
    )


def _merge(draft: Draft, weights: ir.Value, value: ir.Value, width: int) -> ir.Value:
    mixed = draft.op("Transpose", draft.op("MatMul", weights, value), perm=[0, 2, 1, 3])
    return draft.op("Reshape", mixed, shape=[0, 0, width])


def _weights(
    node: ir.Node,
    draft: Draft,
    query: ir.Value,
    key: ir.Value,
    width: int,
    mask: ir.Value | None,
    attention_bias: ir.Value | None,
) -> ir.Value:
    dtype = known(known(node.inputs[0]).dtype)
    scale = node.attributes.get_float("scale", 0.0) or math.sqrt(_head_count(node, width) / width)
    scaled = draft.op("Mul", query, draft.constant(scale, dtype))
    scores = draft.op("MatMul", scaled, draft.op("Transpose", key, perm=[0, 1, 3, 2]))
    if attention_bias is not None:
        scores = draft.op("Add", scores, attention_bias)
    if mask is not None:
        filtered = draft.constant(max(node.attributes.get_float("mask_filter_value", -1e4), dtype.min), dtype)
        penalty = draft.op("Where", _attended(node, draft, mask, key), draft.constant(0, dtype), filtered)
        scores = draft.op("Add", scores, penalty)
    if node.attributes.get_int("unidirectional", 0):
        queries, keys = _length(draft, query), _length(draft, key)
        own = draft.op("Unsqueeze", _range(draft, draft.op("Sub", keys, queries), keys), axes=[1])
        ahead = draft.op("Greater", _range(draft, draft.constant(0), keys), own)
        scores = draft.op("Where", ahead, draft.constant(dtype.min, dtype), scores)
    return draft.op("Softmax", scores, axis=3)


def _attended(node: ir.Node, draft: Draft, mask: ir.Value, key: ir.Value) -> ir.Value:
    """Which keys count, from their number per batch item or from a flag for each."""
    shape = known(mask.shape)
    if len(shape) == 1:
        # A longer vector holds start positions too.
        producer = mask.producer()
        counted = producer is not None and producer.op_type == "EmbedLayerNormalization"
        batch = known(known(node.inputs[0]).shape)[0]
        require(counted or (shape[0] == batch and batch != ir.SymbolicDim(None)))
        lengths = draft.op("Unsqueeze", draft.cast(mask, ir.DataType.INT64), axes=[1, 2, 3])
        return draft.op("Less", _range(draft, draft.constant(0), _length(draft, key)), lengths)
    require(len(shape) in (2, 3))
    flags = draft.op("Unsqueeze", mask, axes=[1, 2] if len(shape) == 2 else [1])
    return draft.op("Greater", flags, draft.constant(0, _INT32))


def _length(draft: Draft, heads: ir.Value) -> ir.Value:
    return draft.op("Gather", draft.op("Shape", heads), draft.constant(2))


def _range(draft: Draft, start: ir.Value, limit: ir.Value) -> ir.Value:
    return draft.op("Range", start, limit, draft.constant(1))


_ATTENTION: dict[str, Callable[[ir.Node, Draft], None]] = {
    "com.microsoft::Attention": _packed,
    "com.microsoft::MultiHeadAttention": _multi_head,
}

# Always, since the parser crashes on MultiHeadAttention, and takes this Attention for the standard one.
UNFUSE_ATTENTION = Rule.by_operator(
    "unfuse_attention",
    "ONNX Runtime's fused attention became matrix products and a softmax.",
    ("always",),
    _ATTENTION,
)
