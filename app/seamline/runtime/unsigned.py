"""Making the int8 operand of a uint8 x int8 product unsigned, together with its zero point.

ONNX Runtime's kernels for two operands of one type do not saturate.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

import onnx
import onnx.inliner
import onnxruntime
from onnx import TensorProto, helper

_Operand = tuple[int, int]
"""The positions of a tensor and of its zero point among a node's inputs."""

# The operands that must not be int8, after the one that makes it matter. None: that one is quantised inside.
_PRODUCTS: dict[str, tuple[_Operand | None, list[_Operand]]] = {
    "MatMulInteger": ((0, 2), [(1, 3)]),
    "ConvInteger": ((1, 3), [(0, 2)]),
    "QLinearMatMul": ((0, 2), [(3, 5)]),
    "QLinearConv": ((0, 2), [(3, 5)]),
    "QGemm": ((0, 2), [(3, 5)]),
    "MatMulIntegerToFloat": ((0, 4), [(1, 5)]),
    "QAttention": ((0, 6), [(1, 7)]),
    "DynamicQuantizeMatMul": (None, [(1, 3)]),
    "DynamicQuantizeLSTM": (None, [(1, 9), (2, 11)]),
}


def with_unsigned_products(path: Path, content: bytes, options: onnxruntime.SessionOptions) -> Path | bytes:
    """The model to open with `options`, which this adds to. `content` is that of `path`."""
    model = _with_products_inlined(onnx.load_model_from_string(content))
    graphs = list(_graphs(model.graph))
    nodes = [node for graph in (*graphs, *model.functions) for node in graph.node]
    weights = {tensor.name for graph in graphs for tensor in graph.initializer}
    if any(node.op_type == "DequantizeLinear" and not weights.issuperset(node.input[:1]) for node in nodes):
        # The optimiser would fuse Q/DQ into such products.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    if not any(node.op_type in _PRODUCTS for node in nodes):
        return path
    model = onnx.shape_inference.infer_shapes(model)
    _make_unsigned(model.graph, {})
    folder = str(path.absolute().parent)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    return bytes(model.SerializeToString())


def _with_products_inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Types are known only outside functions. ONNX's inliner would lose the defaults of attributes."""
    hidden = (node.op_type in _PRODUCTS for function in model.functions for node in function.node)
    if not any(hidden) or any(function.attribute_proto for function in model.functions):
        return model
    imported = {each.domain for each in model.opset_import}
    inner = {each.domain: each for function in model.functions for each in function.opset_import}
    model.opset_import.extend(each for each in inner.values() if each.domain not in imported)
    return onnx.inliner.inline_local_functions(model)


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for body in _bodies(node):
            yield from _graphs(body)


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def _make_unsigned(graph: onnx.GraphProto, outer: Mapping[str, int]) -> None:
    values = (*graph.input, *graph.value_info, *graph.output)
    types = {**outer, **{value.name: value.type.tensor_type.elem_type for value in values}}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}

    def is_of(dtype: int, node: onnx.NodeProto, operand: _Operand) -> bool:
        return any(types.get(node.input[at]) == dtype for at in operand if at < len(node.input))

    for place, node in reversed(list(enumerate(graph.node))):
        for body in _bodies(node):
            _make_unsigned(body, types)
        if node.op_type not in _PRODUCTS or node.domain not in ("", "ai.onnx", "com.microsoft"):
            continue
        other, operands = _PRODUCTS[node.op_type]
        if other is not None and not is_of(TensorProto.UINT8, node, other):
            continue
        for at in (at for operand in operands if is_of(TensorProto.INT8, node, operand) for at in operand):
            node.input.extend([""] * (at + 1 - len(node.input)))
            unsigned = f"seamline.unsigned:{at}:{next(filter(None, node.output), '')}"
            for new in reversed(_plus_128(node.input[at], unsigned)):
                graph.node.insert(place, new)
            node.input[at] = unsigned


def _plus_128(signed: str, result: str) -> list[onnx.NodeProto]:
    """A zero point that is left out is 0."""
    offset, wide, total = (f"{result}:{part}" for part in ("offset", "wide", "total"))
    constant = helper.make_node(
        "Constant", [], [offset], value=helper.make_tensor("", TensorProto.INT32, [], [128])
    )
    adding = [
        helper.make_node("Cast", [signed], [wide], to=TensorProto.INT32),
        helper.make_node("Add", [wide, offset], [total]),
    ]
    narrow = helper.make_node("Cast", [total if signed else offset], [result], to=TensorProto.UINT8)
    return [constant, *(adding if signed else ()), narrow]
