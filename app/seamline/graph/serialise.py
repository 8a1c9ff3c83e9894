"""From a model to its proto, with the caller deciding where each weight's data goes.

onnx-ir's own serialiser renames the tensors that it writes, which clones of a model share, and copies
all their data. So graphs are walked here, and the leaves are left to it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir import serde

from seamline.graph import maps

Placer = Callable[[ir.TensorProtocol, onnx.TensorProto, bool], bool]
"""Given a tensor, its proto without data, and whether it is an initializer of the main graph: says
where the data is and returns True, or returns False to have it embedded."""

_KINDS = ir.AttributeType
_NESTING = frozenset({_KINDS.TENSOR, _KINDS.TENSORS, _KINDS.GRAPH, _KINDS.GRAPHS})
_VALUE_INFO_IN_FUNCTIONS = 10


def serialise(model: ir.Model, place: Placer) -> onnx.ModelProto:
    proto = onnx.ModelProto(ir_version=model.ir_version)
    for field in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
        if value := getattr(model, field):
            setattr(proto, field, value)
    _opsets(proto, model.opset_imports)
    _metadata(proto, model.metadata_props)
    _graph(proto.graph, model.graph, place, is_main=True)
    for function in model.functions.values():
        into = proto.functions.add(name=function.name, domain=function.domain)
        _function(into, function, place)
        if model.ir_version < _VALUE_INFO_IN_FUNCTIONS:
            into.ClearField("value_info")
    return proto


def _opsets(proto: Any, opsets: Mapping[str, int]) -> None:
    for domain, version in sorted(opsets.items()):
        proto.opset_import.add(domain=domain, version=version)


def _metadata(proto: Any, entries: Mapping[str, str]) -> None:
    for key, value in sorted(entries.items()):
        proto.metadata_props.add(key=key, value=value)


def _value(proto: onnx.ValueInfoProto, value: ir.Value) -> None:
    serde.serialize_value_into(proto, value)
    if value.dtype == ir.DataType.UNDEFINED:
        maps.restore(proto)


def _graph(proto: onnx.GraphProto, graph: ir.Graph, place: Placer, *, is_main: bool = False) -> None:
    proto.name = graph.name or "graph"
    if graph.doc_string:
        proto.doc_string = graph.doc_string
    _metadata(proto, graph.metadata_props)
    for value in graph.inputs:
        _value(proto.input.add(), value)
    for name, value in graph.initializers.items():
        if value.const_value is None:
            raise ValueError(f"The initializer '{name}' has no data.")
        _tensor(proto.initializer.add(name=name), value.const_value, place, is_main=is_main)
    _nodes(proto, graph, place)
    for value in graph.outputs:
        _value(proto.output.add(), value)


def _function(proto: onnx.FunctionProto, function: ir.Function, place: Placer) -> None:
    if function.overload:
        proto.overload = function.overload
    if function.doc_string:
        proto.doc_string = function.doc_string
    _opsets(proto, function.opset_imports)
    _metadata(proto, function.metadata_props)
    proto.input.extend(value.name or "" for value in function.inputs)
    proto.output.extend(value.name or "" for value in function.outputs)
    for attribute in function.attributes.values():
        if attribute.value is None:
            proto.attribute.append(attribute.name)
        else:
            _attribute(proto.attribute_proto.add(), attribute, place)
    for value in dict.fromkeys((*function.inputs, *function.outputs)):
        if value.type is not None:
            _value(proto.value_info.add(), value)
    _nodes(proto, function, place)


def _nodes(proto: onnx.GraphProto | onnx.FunctionProto, nodes: Iterable[ir.Node], place: Placer) -> None:
    for node in nodes:
        # An omitted output keeps its slot: for some operators the count of outputs has a meaning.
        into = proto.node.add(
            op_type=node.op_type,
            name=node.name or None,
            domain=node.domain or None,
            overload=node.overload or None,
            input=[(value.name or "") if value else "" for value in node.inputs],
            output=[value.name or "" for value in node.outputs],
        )
        for attribute in node.attributes.values():
            _attribute(into.attribute.add(), attribute, place, is_weight=node.op_type == "Constant")
        # A view's inner tensors have the shapes, and the outputs, of another graph.
        for value in () if isinstance(nodes, ir.GraphView) else node.outputs:
            if value.type is not None and value.name and not value.is_graph_output():
                _value(proto.value_info.add(), value)


def _attribute(
    proto: onnx.AttributeProto, attribute: ir.Attr, place: Placer, is_weight: bool = False
) -> None:
    if attribute.is_ref():
        serde.serialize_reference_attribute_into(proto, attribute)
        return
    if attribute.type not in _NESTING:
        serde.serialize_attribute_into(proto, attribute)
        return
    proto.name = attribute.name
    proto.type = attribute.type.value  # type: ignore[assignment]
    if attribute.type == _KINDS.GRAPH:
        _graph(proto.g, attribute.value, place)
    elif attribute.type == _KINDS.GRAPHS:
        for graph in attribute.value:
            _graph(proto.graphs.add(), graph, place)
    elif attribute.type == _KINDS.TENSOR:
        # Runtimes look for external data in a Constant's attribute, and in no other.
        _tensor(proto.t, attribute.value, place if is_weight else None)
    else:
        for tensor in attribute.value:
            _tensor(proto.tensors.add(), tensor, None)


def _tensor(
    proto: onnx.TensorProto, tensor: ir.TensorProtocol, place: Placer | None, *, is_main: bool = False
) -> None:
    proto.data_type = int(tensor.dtype)
    proto.dims.extend(tensor.shape.numpy())
    if isinstance(tensor, ir.StringTensor):
        proto.string_data.extend(tensor.string_data())
    elif tensor.dtype == ir.DataType.STRING:
        proto.string_data.extend(s.encode() if isinstance(s, str) else s for s in tensor.numpy().flat)
    elif place is None or not place(tensor, proto, is_main):
        proto.raw_data = tensor.tobytes()
