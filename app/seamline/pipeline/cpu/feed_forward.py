"""Running a feed-forward block on some rows at a time, since its hidden tensors are the largest after scores.

Its other operands are constants that every row shares, so the same nodes compute the same rows, in a Scan.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from seamline.graph.draft import Draft, attributes_of
from seamline.graph.names import Names
from seamline.pipeline.cpu.products import is_op, product_pairs

ROWS = 1024
"""At most, in one step."""

_FIRST_OPSET_WITH_INTEGER_MIN = 12


def split_rows(model: ir.Model) -> bool:
    """In place. Returns whether there was any such block. A run on an empty tensor fails."""
    graph, opset = model.graph, model.opset_imports.get("", 0)
    if opset < _FIRST_OPSET_WITH_INTEGER_MIN:
        return False
    names, found = Names.of(graph), False
    for nodes in filter(is_feed_forward, product_pairs(graph)):
        _split(graph, nodes, opset, names)
        found = True
    return found


def is_feed_forward(pair: Sequence[ir.Node]) -> bool:
    first, *between, last = pair
    inner = {node.outputs[0] for node in pair}
    weights = [_constant_shape(node.inputs[1]) for node in (first, last)]
    others = [_constant_shape(value) for node in between for value in node.inputs if value not in inner]
    return (
        not any(is_op(node, "Softmax") for node in between)
        and all(shape is not None and len(shape) == 2 and all(shape) for shape in weights)
        and all(shape is not None and math.prod(shape[:-1]) == 1 for shape in others)
    )


def _constant_shape(value: ir.Value | None) -> Sequence[int] | None:
    node = value.producer() if value else None
    if node and is_op(node, "Cast", "Identity"):
        return _constant_shape(node.inputs[0])
    if node and is_op(node, "Constant") and "value" in node.attributes:
        return node.attributes["value"].as_tensor().shape.numpy()
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.shape.numpy()


def _split(graph: ir.Graph, nodes: Sequence[ir.Node], opset: int, names: Names) -> None:
    source, old = nodes[0].inputs[0], nodes[-1].outputs[0]
    draft, body = Draft(opset), Draft(opset)
    op, number = draft.op, draft.constant

    def rounded_up(dividend: ir.Value, divisor: ir.Value) -> ir.Value:
        return op(
            "Max", op("Div", op("Add", dividend, op("Sub", divisor, number([1]))), divisor), number([1])
        )

    shape = op("Shape", source)
    leading = op("Slice", shape, starts=[0], ends=[-1])
    count = op("ReduceProd", op("Concat", number([1]), leading, axis=0))
    rows = op("Reshape", source, op("Concat", count, op("Slice", shape, starts=[-1], ends=[2**31]), axis=0))
    # The steps are of one size, so the last row may come several times.
    steps = rounded_up(count, number([ROWS]))
    size = rounded_up(count, steps)
    places = op("Range", number(0), op("Squeeze", op("Mul", steps, size)), number(1))
    places = op("Min", places, op("Sub", count, number([1])))
    places = op("Reshape", places, op("Concat", steps, size, axis=0))

    chosen = ir.Value(name=names.claim("rows"), type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([None]))
    known = {nodes[0].outputs[0]: body.op("MatMul", body.op("Gather", rows, chosen), nodes[0].inputs[1])}
    for node in nodes[1:]:
        inputs = (value and known.get(value, value) for value in node.inputs)
        known[node.outputs[0]] = body.op(node.op_type, *inputs, **attributes_of(node))
    width = (_constant_shape(nodes[-1].inputs[1]) or ())[1]
    # ONNX Runtime must know the rank of what a step gives.
    matrix = body.op("Reshape", known[old], body.constant([-1, width]))
    step = ir.Graph([chosen], [matrix], nodes=body.take(graph, names, "rows"), name=names.claim("steps"))

    result = op("Reshape", op("Scan", places, body=step, num_scan_inputs=1), number([-1, width]))
    result = op("Slice", result, number([0]), count)
    result = op("Reshape", result, op("Concat", leading, number([width]), axis=0))
    # A constant of a higher rank adds leading axes, as in the model itself.
    rank = max((len(_constant_shape(v) or ()) for node in nodes[1:-1] for v in node.inputs), default=0)
    result = op("Expand", result, number([1] * rank)) if rank > 1 else result
    graph.insert_before(nodes[-1], draft.take(graph, names, "steps"))
    result.name, result.type, result.shape = old.name, old.type, old.shape
    old.replace_all_uses_with(result, replace_graph_outputs=True)
    graph.remove(nodes, safe=True)
