"""The activations and products that ONNX Runtime's optimiser fuses, as standard operators again."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import onnx_ir as ir

from seamline.graph.draft import Draft, attributes_of, known, operands, require
from seamline.graph.rewrite import Rule

# The attributes that an activation's fused parameters stand for, in order.
_PARAMETERS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "LeakyRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}


def _gelu(node: ir.Node, draft: Draft) -> None:
    (x,), (bias,) = operands(node, 1, 1)
    dtype, fast = known(x.dtype), node.op_type == "FastGelu"
    x = x if bias is None else draft.op("Add", x, bias)
    if draft.opset >= 20:
        draft.replace(node, draft.op("Gelu", x, approximate="tanh" if fast else "none"))
        return
    if fast:
        cubic = draft.op(
            "Mul", draft.op("Mul", x, x), draft.constant(0.044715 * math.sqrt(2 / math.pi), dtype)
        )
        slope = draft.op("Add", cubic, draft.constant(math.sqrt(2 / math.pi), dtype))
        step = draft.op("Tanh", draft.op("Mul", x, slope))
    else:
        step = draft.op("Erf", draft.op("Div", x, draft.constant(math.sqrt(2), dtype)))
    half = draft.op("Mul", x, draft.constant(0.5, dtype))
    draft.replace(node, draft.op("Mul", half, draft.op("Add", step, draft.constant(1, dtype))))


def _quick_gelu(node: ir.Node, draft: Draft) -> None:
    (x,), _ = operands(node, 1, 0)
    alpha = draft.constant(node.attributes.get_float("alpha", 1.702), known(x.dtype))
    draft.replace(node, draft.op("Mul", x, draft.op("Sigmoid", draft.op("Mul", x, alpha))))


def _matmul(node: ir.Node, draft: Draft) -> None:
    factors, _ = operands(node, 2, 0)
    product = draft.op(
        "MatMul", *(_transposed(node, draft, x, side) for x, side in zip(factors, "AB", strict=True))
    )
    if (alpha := node.attributes.get_float("alpha", 1.0)) != 1.0:
        product = draft.op("Mul", product, draft.constant(alpha, known(factors[0].dtype)))
    draft.replace(node, product)


def _transposed(node: ir.Node, draft: Draft, x: ir.Value, side: str) -> ir.Value:
    matrix, batch = (node.attributes.get_int(f"{flag}{side}", 0) for flag in ("trans", "transBatch"))
    if not (matrix or batch) or len(known(x.shape)) < 2:
        return x
    order = list(range(len(known(x.shape))))
    if batch:
        order.insert(-1, order.pop(0))
    if matrix:
        order[-2:] = order[-1], order[-2]
    return draft.op("Transpose", x, perm=order)


def _gemm(node: ir.Node, draft: Draft) -> None:
    attributes = attributes_of(node)
    name = attributes.pop("activation", "")
    given = {key: attributes.pop(f"activation_{key}", None) for key in ("alpha", "beta", "gamma")}
    parameters = [known(given[key]) for key in known(_PARAMETERS.get(name))]
    draft.replace(node, _activate(draft, draft.op("Gemm", *node.inputs, **attributes), name, parameters))


def _conv(node: ir.Node, draft: Draft) -> None:
    (x, weight), (bias, residual) = operands(node, 2, 2)
    attributes = attributes_of(node)
    name, parameters = attributes.pop("activation", None), attributes.pop("activation_params", ())
    result = draft.op("Conv", x, weight, bias, **attributes)
    result = result if residual is None else draft.op("Add", result, residual)
    if name == "Clip":
        require(len(parameters) == 2)
        low, high = (draft.constant(bound, known(x.dtype)) for bound in parameters)
        result = draft.op("Min", draft.op("Max", result, low), high)
    elif name is not None:
        result = _activate(draft, result, name, parameters)
    draft.replace(node, result)


def _activate(draft: Draft, x: ir.Value, name: str, parameters: Sequence[float]) -> ir.Value:
    keys = known(_PARAMETERS.get(name))
    require(len(keys) == len(parameters))
    return draft.op(name, x, **dict(zip(keys, parameters, strict=True)))


_FUSED: dict[str, Callable[[ir.Node, Draft], None]] = {
    "com.microsoft::Gelu": _gelu,
    "com.microsoft::BiasGelu": _gelu,
    "com.microsoft::FastGelu": _gelu,
    "com.microsoft::QuickGelu": _quick_gelu,
    "com.microsoft::FusedMatMul": _matmul,
    "com.microsoft::FusedGemm": _gemm,
    "com.microsoft::FusedConv": _conv,
}

UNFUSE = Rule.by_operator(
    "unfuse", "One of ONNX Runtime's fused operators became standard ones.", ("refused",), _FUSED
)
