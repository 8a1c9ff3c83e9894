"""FLOPs per node and bytes per tensor, at the opt shapes. A multiply-add is two FLOPs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir
import sympy

from seamline.graph.analysis import Analysis
from seamline.graph.edges import bodies
from seamline.graph.shapes.symbols import Dim
from seamline.graph.types import element_bytes

Shape = Sequence[int]

ASSUMED_SIZE = 100
"""Stands in, for costs alone, for a size or a trip count that nothing bounds."""

# These move or look at data, and compute nothing.
_FREE = frozenset(
    [
        "Shape",
        "Size",
        "Reshape",
        "Flatten",
        "Squeeze",
        "Unsqueeze",
        "Identity",
        "Transpose",
        "Concat",
        "Split",
        "Slice",
        "Expand",
        "Tile",
        "Pad",
        "Gather",
        "GatherElements",
        "GatherND",
        "ConstantOfShape",
        "Cast",
        "CastLike",
        "Dropout",
        "DepthToSpace",
        "SpaceToDepth",
    ]
)
_PASSES = {"Softmax": 5, "LogSoftmax": 5, "LayerNormalization": 8, "InstanceNormalization": 8, "Gelu": 8}


class Costs:
    def __init__(self, analysis: Analysis, usual: Mapping[sympy.Symbol, int]) -> None:
        self._dims = analysis.dims
        point = {root: usual.get(root, ASSUMED_SIZE) for root in analysis.symbols.roots}
        self._size: Callable[[Dim], int] = functools.cache(
            lambda dim: max(0, analysis.symbols.evaluator(dim)(point))
        )
        self._shapes: dict[tuple[Dim, ...], Shape] = {}
        self.flops = {node: self._flops(node) for node in analysis.model.graph}

    def bytes(self, value: ir.Value) -> int:
        return math.ceil(math.prod(self._shape(value)) * element_bytes(value))

    def _shape(self, value: ir.Value | None) -> Shape:
        dims = None if value is None else self._dims.get(value)
        if dims is None:
            return (ASSUMED_SIZE,)
        if dims not in self._shapes:
            self._shapes[dims] = tuple(map(self._size, dims))
        return self._shapes[dims]

    def _flops(self, node: ir.Node) -> int:
        if node.op_type in _FREE or not node.outputs:
            return 0
        if node.attributes and (nested := bodies(node)):
            most = max(sum(map(self._flops, body)) for body in nested)
            return most if node.op_type == "If" else most * self._trips(node)
        inputs = [self._shape(value) for value in node.inputs]
        output = max((self._shape(value) for value in node.outputs if value.name), key=math.prod, default=())
        if (formula := _FORMULAS.get(node.op_type)) is not None:
            try:
                return formula(node, inputs, output)
            except IndexError:
                pass  # A rank is unknown.
        return _PASSES.get(node.op_type, 1) * max(math.prod(output), math.prod(inputs[0]) if inputs else 0)

    def _trips(self, node: ir.Node) -> int:
        if node.op_type == "Scan":
            return (*self._shape(node.inputs[-1]), 1)[0]
        limit = node.inputs[0].const_value if node.inputs and node.inputs[0] is not None else None
        counted = node.op_type == "Loop" and limit is not None and limit.size == 1
        return min(max(int(limit.numpy().item()), 0), 10**4) if limit and counted else ASSUMED_SIZE


def _matmul(node: ir.Node, inputs: Sequence[Shape], output: Shape) -> int:
    depth = inputs[0][-2] if node.attributes.get_int("transA", 0) else inputs[0][-1]
    return 2 * math.prod(output) * depth


def _conv(weight: int) -> Callable[[ir.Node, Sequence[Shape], Shape], int]:
    return lambda _, inputs, output: 2 * math.prod(output) * math.prod(inputs[weight][1:])


def _recurrent(node: ir.Node, inputs: Sequence[Shape], _: Shape) -> int:
    return 2 * math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))


def _einsum(node: ir.Node, inputs: Sequence[Shape], output: Shape) -> int:
    terms = node.attributes.get_string("equation", "").replace(" ", "").split("->")[0].split(",")
    sizes: dict[str, int] = {}
    for term, shape in zip(terms, inputs, strict=False):
        head, _, tail = term.partition("...")
        sizes |= dict(zip(head, shape, strict=False)) | dict(zip(tail[::-1], shape[::-1], strict=False))
        sizes["..."] = max(sizes.get("...", 1), math.prod(shape[len(head) : len(shape) - len(tail)]))
    return 2 * math.prod(sizes.values())


def _attention(node: ir.Node, inputs: Sequence[Shape], output: Shape) -> int:
    if node.domain and node.op_type == "Attention":
        # This one projects its input with a packed weight first.
        return 2 * math.prod(inputs[0]) * inputs[1][-1] + 4 * math.prod(output) * inputs[0][-2]
    keys = inputs[1] if len(inputs) > 1 and len(inputs[1]) > 1 else inputs[0]
    return 4 * math.prod(inputs[0]) * keys[-2]


_FORMULAS: dict[str, Callable[[ir.Node, Sequence[Shape], Shape], int]] = {
    **dict.fromkeys(
        [
            "MatMul",
            "Gemm",
            "MatMulInteger",
            "QLinearMatMul",
            "FusedMatMul",
            "FusedGemm",
            "QGemm",
            "MatMulNBits",
            "MatMulIntegerToFloat",
            "DynamicQuantizeMatMul",
        ],
        _matmul,
    ),
    **dict.fromkeys(("Conv", "ConvInteger", "FusedConv", "DeformConv"), _conv(1)),
    "QLinearConv": _conv(3),
    "ConvTranspose": lambda _, inputs, __: 2 * math.prod(inputs[0]) * math.prod(inputs[1][1:]),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), _recurrent),
    "Einsum": _einsum,
    **dict.fromkeys(("Attention", "MultiHeadAttention", "GroupQueryAttention"), _attention),
}
