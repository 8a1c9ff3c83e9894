"""Finding two matrix products with nothing but elementwise work between them."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

_ELEMENTWISE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Where", "IsNaN", "Cast"}
    | {"Tanh", "Erf", "Sigmoid", "Relu", "Gelu"}
)


def product_pairs(graph: ir.Graph) -> Iterator[list[ir.Node]]:
    """The nodes from one MatMul to the next, in order, where nothing else reads what lies between.

    A Softmax may be among them. The caller may replace each pair before it draws the next.
    """
    order = {node: place for place, node in enumerate(graph)}
    for node in order:
        nodes = _up_to_next_product(node) if node.graph is graph and is_op(node, "MatMul") else set()
        if nodes and nodes <= order.keys():
            yield sorted(nodes, key=order.__getitem__)


def is_op(node: ir.Node, *op_types: str) -> bool:
    return not node.domain and node.op_type in op_types


def _up_to_next_product(first: ir.Node) -> set[ir.Node]:
    nodes, ends, stack = {first}, set(), [first.outputs[0]]
    while stack:
        if (value := stack.pop()).is_graph_output() or not value.uses():
            return set()
        for node, position in value.uses():
            if is_op(node, "MatMul") and position == 0:
                ends.add(node)
            elif not (is_op(node, "Softmax", *_ELEMENTWISE) or _keeps_shape(node)):
                return set()
            elif node not in nodes:
                nodes.add(node)
                stack += node.outputs
    return nodes | ends if len(ends) == 1 else set()


def _keeps_shape(node: ir.Node) -> bool:
    """The Shape or the Reshape of `Reshape(Softmax(x), Shape(x))`, as TensorRT's networks have it."""
    if is_op(node, "Shape"):
        return all(is_op(user, "Reshape") and _keeps_shape(user) for user in node.outputs[0].consumers())
    softmax, shape = (*(value.producer() if value else None for value in node.inputs), None, None)[:2]
    if not (is_op(node, "Reshape") and softmax and shape):
        return False
    return (
        is_op(softmax, "Softmax")
        and is_op(shape, "Shape")
        and shape.inputs == softmax.inputs
        and not shape.attributes
    )
