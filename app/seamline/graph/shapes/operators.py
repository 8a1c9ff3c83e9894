"""The output types and shapes of one ordinary node: by our own rule, by the library's, or by ONNX's."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_shape_inference import ShapeInferenceContext, ShapeInferenceError, registry

from seamline.graph.edges import operator_of
from seamline.graph.shapes.arguments import shape_arguments
from seamline.graph.shapes.attention import FUSED_ATTENTION
from seamline.graph.shapes.contents import Contents, Operands, UnknownError
from seamline.graph.shapes.rules import RULES, Fresh, Sketch
from seamline.graph.shapes.symbols import Symbols

# The input whose type the result has, where the library takes another's: a zero point, and a scale.
_TYPED_BY = {"com.microsoft::QGemm": 8, "com.microsoft::QEmbedLayerNormalization": 8}


class _Context(ShapeInferenceContext):  # type: ignore[misc]
    """The library's context, without its tracking of contents, which `contents.py` replaces."""

    def set_symbolic_value(self, value: ir.Value, data: list[int | ir.SymbolicDim]) -> None:
        pass

    def get_symbolic_value(self, value: ir.Value) -> list[int | ir.SymbolicDim] | None:
        return None if value.const_value is None else super().get_symbolic_value(value)


class Operators:
    def __init__(self, opsets: Mapping[str, int], symbols: Symbols) -> None:
        registry.collect()
        self._opsets = opsets
        self._symbols = symbols
        self._context = _Context(opsets, policy="override")

    def infer(self, operands: Operands) -> list[Sketch]:
        """Set the types of the node's outputs, and sketch their shapes. Raises `ConflictError`."""
        node = operands.node
        rule = FUSED_ATTENTION.get(operator_of(node)) if node.domain else RULES.get(node.op_type)
        stand_in = self._stand_in(operands, with_shapes=rule is None)
        if not self._ask_library(stand_in):
            self._ask_onnx(stand_in)
        for output, inferred in zip(node.outputs, stand_in.outputs, strict=True):
            if inferred.type is not None and inferred.dtype != ir.DataType.UNDEFINED:
                output.type = inferred.type
        if (at := _TYPED_BY.get(operator_of(node))) and (typed := dict(enumerate(node.inputs)).get(at)):
            node.outputs[0].type = typed.type
        if rule is not None:
            try:
                return rule(operands)[: len(node.outputs)]
            except (UnknownError, IndexError, ValueError):
                return [None] * len(node.outputs)
        # Without the contents of a shape argument, the library assumes its default.
        blind = any(stand_in.inputs[node.inputs.index(v)].const_value is None for v in shape_arguments(node))  # type: ignore[union-attr]
        if blind and node.op_type.startswith("Reduce") and not operands.attribute("keepdims", 1):
            return [None]
        return [self._sketch(output.shape, blind) for output in stand_in.outputs]

    def _sketch(self, shape: ir.Shape | None, blind: bool) -> Sketch:
        if shape is None:
            return None
        dims = [None if blind else self._symbols.from_ir(dim) for dim in shape]
        return [Fresh() if dim is None else dim for dim in dims]

    def _stand_in(self, operands: Operands, *, with_shapes: bool) -> ir.Node:
        """A detached copy of the node, so that no library writes to the real graph."""
        node = operands.node
        inputs: list[ir.Value | None] = []
        for index, value in enumerate(node.inputs):
            if value is None:
                inputs.append(None)
                continue
            copy = ir.Value(name=f"in{index}", type=value.type)
            if with_shapes:
                dims = operands.shapes[index]
                copy.shape = None if dims is None else ir.Shape([self._symbols.to_ir(dim) for dim in dims])
                copy.const_value = _constant(value, operands.contents[index])
            inputs.append(copy)
        outputs = [
            ir.Value(name=f"out{index}" if value.name else "") for index, value in enumerate(node.outputs)
        ]
        return ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs)

    def _ask_library(self, node: ir.Node) -> bool:
        infer = registry.get(node.domain, node.op_type, version=self._context.get_opset_version(node.domain))
        if infer is None:
            return False
        try:
            infer(self._context, node)
        except (ShapeInferenceError, ValueError, TypeError, IndexError, AttributeError, ZeroDivisionError):
            return False
        return all(output.type is not None for output in node.outputs if output.name)

    def _ask_onnx(self, node: ir.Node) -> None:
        inputs = [value for value in node.inputs if value is not None]
        # An unknown operator or an untyped input is a finding, and ONNX raises many types for those.
        with contextlib.suppress(Exception):
            types = onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self._opsets.get(node.domain, 1), node.domain),
                ir.serde.serialize_node(node),
                {value.name or "": ir.serde.serialize_value(value).type for value in inputs},
                {v.name or "": ir.serde.serialize_tensor(v.const_value) for v in inputs if v.const_value},
            )
            for output in node.outputs:
                if (found := types.get(output.name or "")) is not None:
                    output.type = ir.serde.deserialize_type_proto_for_type(found)
                    output.shape = ir.serde.deserialize_type_proto_for_shape(found)


def _constant(value: ir.Value, contents: Contents | None) -> ir.TensorProtocol | None:
    if contents is None or value.dtype is None:
        return None
    if value.const_value is not None:
        return value.const_value
    items: list[Any] = list(contents.flat)
    if not all(isinstance(item, int) or item.is_number for item in items):
        return None
    numbers = [item if isinstance(item, int) else float(item) for item in items]
    return ir.tensor(np.array(numbers).astype(value.dtype.numpy()).reshape(contents.shape))
