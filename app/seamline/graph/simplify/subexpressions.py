"""When two nodes are sure to give the same result."""

from __future__ import annotations

import math
from collections.abc import Hashable

import onnx_ir as ir

from seamline.graph.edges import RANDOM_OPS, is_random
from seamline.graph.simplify.constants import constant_of

SMALL_BYTES = 1024

_PLAIN = frozenset(ir.AttributeType[kind + many] for kind in ("INT", "FLOAT", "STRING") for many in ("", "S"))
_NESTING = frozenset({"If", "Loop", "Scan", "SequenceMap"})
# Pure, but where they stand tells a backend which arithmetic to do in integers.
_QUANTISING = frozenset({"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"})


def is_pure(node: ir.Node) -> bool:
    """Whether the node may be folded or merged. An operator from another domain may hold state."""
    if node.domain or node.op_type in _QUANTISING or node.op_type in RANDOM_OPS or node.op_type in _NESTING:
        return False
    return node.op_type != "Dropout" or not is_random(node)


def tensor_key(tensor: ir.TensorProtocol) -> Hashable:
    dtype, dims = tensor.dtype, tensor.shape.numpy()
    if dtype == ir.DataType.STRING or math.prod(dims) * dtype.itemsize > SMALL_BYTES:
        return id(tensor)
    return dtype, dims, tensor.tobytes()


def attributes_key(node: ir.Node) -> Hashable:
    if not node.attributes:
        return ()
    return tuple((name, _attribute_key(item)) for name, item in sorted(node.attributes.items()))


def _attribute_key(attribute: ir.Attr) -> Hashable:
    if attribute.type in _PLAIN:
        # `repr` tells 0.0 from -0.0, which compare equal.
        return repr(attribute.value)
    return tensor_key(attribute.value) if attribute.type == ir.AttributeType.TENSOR else id(attribute)


class CommonSubexpressions:
    """Finds, within one graph, an earlier node that computes the same."""

    def __init__(self) -> None:
        self._first: dict[Hashable, ir.Node] = {}
        self._constants: dict[ir.Value | None, Hashable] = {}

    def earlier(self, node: ir.Node) -> ir.Node | None:
        if not is_pure(node):
            return None
        outputs = tuple(bool(value.name) for value in node.outputs)
        key = (node.op_type, attributes_key(node), outputs, *map(self._input_key, node.inputs))
        first = self._first.setdefault(key, node)
        return None if first is node else first

    def _input_key(self, value: ir.Value | None) -> Hashable:
        tensor = constant_of(value)
        if tensor is None:
            return value
        if value not in self._constants:
            self._constants[value] = tensor_key(tensor)
        return self._constants[value]
