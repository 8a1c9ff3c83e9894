"""Nodes that TensorRT's parser accepts while it ignores part of them.

Their engines would be wrong, and without a GPU no check would show it.
"""

from __future__ import annotations

import onnx_ir as ir

from seamline.graph.analysis import Analysis
from seamline.graph.edges import with_nested
from seamline.graph.shapes.control_flow import may_break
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
    if node.op_type in ("RNN", "GRU", "LSTM") and node.attributes.get_int("layout") == 1:
        return "the layout"
    if node.op_type in ("AveragePool", "LpPool", "MaxPool") and _may_drop_last_window(node, analysis):
        return "the dropping of a last window that starts in the padding, under the ceil_mode"
    return _ignored_of_loop(node, analysis) if node.op_type == "Loop" else None


def _may_drop_last_window(pool: ir.Node, analysis: Analysis) -> bool:
    attributes = pool.attributes
    if not attributes.get_int("ceil_mode", 0) or attributes.get_string("auto_pad", "").startswith("SAME"):
        return False
    kernel = attributes.get_ints("kernel_shape", ())
    count = len(kernel)
    strides, dilations = (attributes.get_ints(name, [1] * count) for name in ("strides", "dilations"))
    pads = attributes.get_ints("pads", [0] * 2 * count)
    dims = analysis.dims.get(pool.inputs[0]) if pool.inputs[0] is not None else None
    sizes = dims[2:] if dims else [None] * count
    for size, width, stride, dilation, before, after in zip(
        sizes, kernel, strides, dilations, pads, pads[count:], strict=False
    ):
        reach = (width - 1) * dilation + 1
        # How far past the last element the last window starts; some dynamic size meets the worst case.
        overhang = (reach - size - before - after) % max(stride, 1) if isinstance(size, int) else stride - 1
        if after + overhang >= reach:
            return True
    return False


def _ignored_of_loop(loop: ir.Node, analysis: Analysis) -> str | None:
    condition = loop.inputs[1] if len(loop.inputs) > 1 else None
    if condition is not None:
        known = analysis.contents.get(condition)
        if known is None or list(known.flat) != [1]:
            return "the initial condition"
    # Without a condition the parser makes a counted loop, and it always stacks as many results as the count.
    stacks = any(v.uses() or v.is_graph_output() for v in loop.outputs[max(0, len(loop.inputs) - 2) :])
    if (condition is None or stacks) and may_break(loop.attributes["body"].as_graph(), analysis.contents.get):
        return "the early exit"
    return None
