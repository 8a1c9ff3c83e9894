"""Running attention one head at a time, since the scores of all heads can be most of a job's memory.

The same nodes compute the same matrices, in a Scan over the leading axes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx_ir as ir

from seamline.graph.draft import Draft, attributes_of
from seamline.graph.names import Names
from seamline.pipeline.cpu.products import is_op, product_pairs

_FIRST_OPSET_WITH_RANGE = 11
_FIRST_OPSET_WITH_LAST_AXIS = 13
_INDEX = ir.TensorType(ir.DataType.INT64)


def split_heads(model: ir.Model) -> bool:
    """In place. Returns whether there was any attention.

    Ranks need not be known here: where they or an empty tensor would change the result, the run fails.
    """
    graph, opset = model.graph, model.opset_imports.get("", 0)
    if opset < _FIRST_OPSET_WITH_RANGE:
        return False
    names, found = Names.of(graph), False
    for nodes in filter(is_attention, product_pairs(graph)):
        _split(graph, nodes, opset, names)
        found = True
    return found


def is_attention(pair: Sequence[ir.Node]) -> bool:
    return sum(is_op(node, "Softmax") for node in pair) == 1


def _split(graph: ir.Graph, nodes: Sequence[ir.Node], opset: int, names: Names) -> None:
    inner, old = {node.outputs[0] for node in nodes}, nodes[-1].outputs[0]
    operands = list(dict.fromkeys(v for node in nodes for v in node.inputs if v and v not in inner))
    draft, body = Draft(opset), Draft(opset)
    op, number = draft.op, draft.constant

    def with_matrices(value: ir.Value, leading: ir.Value) -> ir.Value:
        matrix = op("Slice", op("Shape", value), starts=[-2], ends=[2**31])
        return op("Reshape", value, op("Concat", leading, matrix, axis=0))

    def rank(value: ir.Value | None) -> ir.Value:
        return op("Size", op("Shape", value))

    # Each operand's matrices are numbered, and broadcasting the numbers says which a head reads.
    numbers, indices, known = [], [], {}
    for value in operands:
        leading = op("Slice", op("Shape", value), starts=[0], ends=[-2])
        count = op("ReduceProd", leading, keepdims=0)
        numbers.append(op("Reshape", op("Range", number(0), count, number(1)), leading))
        indices.append(ir.Value(name=names.claim("head"), type=_INDEX, shape=ir.Shape([])))
        known[value] = body.op("Gather", with_matrices(value, number([-1])), indices[-1])
    leading = op("Shape", functools.reduce(functools.partial(op, "Add"), numbers))

    ranks = list(map(rank, nodes[0].inputs))
    for node in nodes:
        attributes = attributes_of(node)
        if node.op_type == "Softmax":
            axis = attributes.get("axis", -1 if opset >= _FIRST_OPSET_WITH_LAST_AXIS else 1)
            ranks += [] if axis == -1 else [number(axis + 1)]
            attributes = {"axis": -1}
        known[node.outputs[0]] = body.op(node.op_type, *(v and known[v] for v in node.inputs), **attributes)
    faults = [
        *(op("Not", op("Equal", each, op("Add", op("Size", leading), number(2)))) for each in ranks),
        op("Less", rank(nodes[-1].inputs[1]), number(2)),
        *(op("Equal", op("Size", value), number(0)) for value in operands),
    ]
    fault = functools.reduce(functools.partial(op, "Or"), faults)
    # After a fault, this index is out of bounds.
    zero = op("Gather", number([0]), draft.cast(fault, _INDEX.dtype))

    # ONNX Runtime must know the rank of what a step gives.
    matrix = body.op("Reshape", known[old], body.constant([0, -1]))
    head = ir.Graph(indices, [matrix], nodes=body.take(graph, names, "head"), name=names.claim("heads"))
    steps = [op("Reshape", op("Expand", op("Add", each, zero), leading), number([-1])) for each in numbers]
    result = with_matrices(op("Scan", *steps, body=head, num_scan_inputs=len(steps)), leading)
    graph.insert_before(nodes[-1], draft.take(graph, names, "heads"))
    result.name, result.type, result.shape = old.name, old.type, old.shape
    old.replace_all_uses_with(result, replace_graph_outputs=True)
    graph.remove(nodes, safe=True)
