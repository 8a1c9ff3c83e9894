"""Composite operators as the function bodies that the ONNX standard defines them by."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir

from seamline.graph.draft import Draft, NoMatchError, known, require
from seamline.graph.edges import bodies
from seamline.graph.rewrite import Rule

# Their bodies take the variance as E[x^2] - E[x]^2, which loses all digits where the mean is large.
_UNSTABLE = ("LayerNormalization", "GroupNormalization", "MeanVarianceNormalization")
# Its body passes uint8 from node to node. The parser accepts each node, and no engine can hold them all.
_FRAGMENTING = ("DynamicQuantizeLinear",)
_KEY_LENGTHS = 6


def _expand(node: ir.Node, draft: Draft) -> None:
    require(node.domain == "" and onnx.defs.has(node.op_type, draft.opset))
    require(node.op_type not in _UNSTABLE + _FRAGMENTING)
    schema = onnx.defs.get_schema(node.op_type, draft.opset)
    body = _body(node, schema, draft.opset)
    given = {
        name: ir.serde.deserialize_attribute(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    } | dict(node.attributes)
    values = dict(zip(body.input, node.inputs, strict=False))
    for inner in body.node:
        _require_fit(inner, draft.opset)
        attributes = [
            ir.Attr(each.name, source.type, source.value)
            for each in inner.attribute
            if (source := _resolve(each, given)) is not None
        ]
        inputs = [values.get(name) for name in inner.input]
        copy = ir.Node("", inner.op_type, inputs, attributes, num_outputs=len(inner.output))
        if inner.op_type == "Constant":
            tensor = known(ir.convenience.get_const_tensor(copy.outputs[0]))
            values[inner.output[0]] = draft.constant(tensor.numpy(), tensor.dtype)
        else:
            draft.nodes.append(copy)
            values.update(
                (name, value) for name, value in zip(inner.output, copy.outputs, strict=True) if name
            )
    draft.replace(node, *map(values.get, body.output))


def _resolve(attribute: onnx.AttributeProto, given: Mapping[str, ir.Attr]) -> ir.Attr | None:
    if attribute.ref_attr_name:
        return given.get(attribute.ref_attr_name)
    require(not attribute.HasField("g") and not attribute.graphs)
    return ir.serde.deserialize_attribute(attribute)


def _body(node: ir.Node, schema: Any, opset: int) -> onnx.FunctionProto:
    """The newest body that the model's opset can hold."""
    version = known(max((v for v in schema.all_function_opset_versions if v <= opset), default=None))
    if version in schema.function_opset_versions:
        content = schema.get_function_with_opset_version(version)
    else:
        require(not bodies(node))
        proto, types = ir.serde.serialize_node(node), [_type(value) for value in node.inputs]
        try:
            content = schema.get_context_dependent_function_with_opset_version(
                version, proto.SerializeToString(), types
            )
        except (RuntimeError, ValueError, IndexError, onnx.defs.SchemaError):
            raise NoMatchError from None
    require(content)
    body = onnx.FunctionProto()
    body.ParseFromString(content)
    return body


def _type(value: ir.Value | None) -> bytes:
    proto = onnx.TypeProto()
    if value is not None:
        ir.serde.serialize_type_into(proto, known(value.type))
        if value.shape is not None:
            ir.serde.serialize_shape_into(proto, value.shape)
    return bytes(proto.SerializeToString())


def _require_fit(node: onnx.NodeProto, opset: int) -> None:
    require(node.domain == "" and onnx.defs.has(node.op_type, opset))
    # A body from an older opset may use an attribute that has since become an input.
    schema = onnx.defs.get_schema(node.op_type, opset)
    require(not schema.deprecated and all(each.name in schema.attributes for each in node.attribute))
    # Another generator would draw other numbers from the same seed.
    require(not node.op_type.startswith("Random"))


def _expand_limited(node: ir.Node, draft: Draft) -> None:
    windowed = any(node.attributes.get_int(f"{side}_window_size", -1) >= 0 for side in ("left", "right"))
    require(windowed or any(node.inputs[_KEY_LENGTHS:]))
    _expand(node, draft)


EXPAND_FUNCTION = Rule(
    "expand_function",
    "A composite operator became the operators that ONNX defines it by.",
    ("refused",),
    None,
    _expand,
)
# After a failed build every node of the partition is a suspect, and most composites are best left whole.
EXPAND_ATTENTION = Rule(
    "expand_attention",
    "Attention became the operators that ONNX defines it by.",
    ("refused", "failed"),
    ("Attention",),
    _expand,
)
# The parser accepts windows and `nonpad_kv_seqlen` and ignores them: the engine would attend to every key.
EXPAND_LIMITED_ATTENTION = Rule(
    "expand_limited_attention",
    "Attention with a window or key lengths became the operators that ONNX defines it by.",
    ("always",),
    ("Attention",),
    _expand_limited,
)
