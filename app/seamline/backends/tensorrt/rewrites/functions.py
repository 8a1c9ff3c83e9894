"""Composite operators as the function bodies that the ONNX standard defines them by."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from seamline.graph.draft import Draft, NoMatchError, known, require
from seamline.graph.rewrite import Rule

# Their bodies take the variance as E[x^2] - E[x]^2, which loses all digits where the mean is large.
_UNSTABLE = ("LayerNormalization", "GroupNormalization", "MeanVarianceNormalization")
_GRAPHS = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


def _expand(node: ir.Node, draft: Draft) -> None:
    require(node.domain == "" and node.op_type not in _UNSTABLE and onnx.defs.has(node.op_type, draft.opset))
    schema = onnx.defs.get_schema(node.op_type, draft.opset)
    body = _body(node, schema, draft.opset)
    given = {
        name: ir.serde.deserialize_attribute(attribute.default_value)
        for name, attribute in schema.attributes.items()
        if attribute.default_value.type
    } | dict(node.attributes)
    values: dict[ir.Value | None, ir.Value | None] = dict(zip(body.inputs, node.inputs, strict=False))
    for inner in body:
        _require_same_operator(inner, body.opset_imports[""], draft.opset)
        attributes = [
            ir.Attr(name, source.type, source.value)
            for name, attribute in inner.attributes.items()
            if (source := given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute)
            is not None
        ]
        require(not any(attribute.type in _GRAPHS for attribute in attributes))
        inputs = [values.get(value) for value in inner.inputs]
        twin = ir.Node("", inner.op_type, inputs, attributes, num_outputs=len(inner.outputs))
        if inner.op_type == "Constant":
            tensor = known(ir.convenience.get_const_tensor(twin.outputs[0]))
            values[inner.outputs[0]] = draft.constant(tensor.numpy(), tensor.dtype)
        else:
            draft.nodes.append(twin)
            values.update(zip(inner.outputs, twin.outputs, strict=True))
    results = dict(zip(body.outputs, map(values.get, body.outputs), strict=True))
    # A body that depends on its context may leave out the outputs that the node does not have.
    named = iter(results.values())
    compact = len(body.outputs) < len(node.outputs)
    outputs = [next(named, None) if old.name or not compact else None for old in node.outputs]
    draft.replace(node, *outputs)


def _body(node: ir.Node, schema: onnx.defs.OpSchema, opset: int) -> ir.Function:
    """The newest body that the model's opset can hold."""
    version = known(max((v for v in schema.all_function_opset_versions if v <= opset), default=None))
    if version in schema.function_opset_versions:
        content = schema.get_function_with_opset_version(version)
    else:
        require(not any(attribute.type in _GRAPHS for attribute in node.attributes.values()))
        proto, types = ir.serde.serialize_node(node), [_type(value) for value in node.inputs]
        try:
            content = schema.get_context_dependent_function_with_opset_version(
                version, proto.SerializeToString(), types
            )
        except (RuntimeError, ValueError, IndexError, onnx.defs.SchemaError):
            raise NoMatchError from None
    require(content)
    return ir.serde.deserialize_function(onnx.FunctionProto.FromString(content))


def _type(value: ir.Value | None) -> bytes:
    proto = onnx.TypeProto()
    if value is not None:
        ir.serde.serialize_type_into(proto, known(value.type))
        if value.shape is not None:
            ir.serde.serialize_shape_into(proto, value.shape)
    return proto.SerializeToString()


def _require_same_operator(node: ir.Node, written_for: int, opset: int) -> None:
    """A body from an older opset may use an attribute that has since become an input."""
    require(node.domain == "" and written_for <= opset and onnx.defs.has(node.op_type, opset))
    schema = onnx.defs.get_schema(node.op_type, opset)
    require(not schema.deprecated and all(name in schema.attributes for name in node.attributes))


def _expand_windowed(node: ir.Node, draft: Draft) -> None:
    require(any(node.attributes.get_int(f"{side}_window_size", -1) >= 0 for side in ("left", "right")))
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
# The parser accepts the window attributes without reading them, so the engine would attend to everything.
EXPAND_WINDOWED_ATTENTION = Rule(
    "expand_windowed_attention",
    "Attention with a window became the operators that ONNX defines it by.",
    ("always",),
    ("Attention",),
    _expand_windowed,
)
