"""Nodes that TensorRT's parser accepts while it ignores part of them.

Their engines would be wrong, and without a GPU no check would show it.
"""

from __future__ import annotations

import onnx_ir as ir

from seamline.graph.analysis import Analysis
from seamline.graph.edges import with_nested
from seamline.partition.selector import Refusal

_NONPAD_KV_SEQLEN = 6


def misread(node: ir.Node, analysis: Analysis) -> Refusal | None:
    for inner in with_nested(node):
        if not inner.domain and (ignored := _ignored(inner, analysis)):
            return Refusal("unsupported", f"TensorRT would ignore {ignored} of {inner.op_type}.")
    return None


def _ignored(node: ir.Node, analysis: Analysis) -> str | None:
    if node.op_type == "Attention":
        if any(node.attributes.get_int(f"{side}_window_size", -1) >= 0 for side in ("left", "right")):
            return "the window"
        if any(node.inputs[_NONPAD_KV_SEQLEN:]):
            return "nonpad_kv_seqlen"
    if node.op_type == "Loop" and len(node.inputs) > 1 and (condition := node.inputs[1]) is not None:
        known = analysis.contents.get(condition)
        if known is None or list(known.flat) != [1]:
            return "the initial condition"
    return None
