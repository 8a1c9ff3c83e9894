"""Checking each graph of a model, and bringing it into the one form that later stages expect."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any

import onnx
from onnx import AttributeProto

from seamline.errors import InvalidModelError
from seamline.graph.mapped import ByteRange
from seamline.graph.reading import operators
from seamline.graph.reading.order import topological_order
from seamline.graph.reading.outline import require_text
from seamline.graph.reading.weights import Weights, data_type

_NO_NODE = -1
_Scope = ChainMap[str, int]
"""Each visible tensor, and the position of the node that makes it in its own graph."""

_AGAIN = "Export the model again."


class Structure:
    """Recursion here follows nesting, which `outline` has already bounded."""

    def __init__(self, model: onnx.ModelProto, opsets: Mapping[str, int], weights: Weights) -> None:
        self._model = model
        self._opsets = opsets
        self._weights = weights
        self._functions = {(item.domain, item.name, item.overload): item for item in model.functions}
        self._in_function = False

    def settle(self, inline_data: Mapping[int, ByteRange]) -> None:
        main = self._model.graph
        self._graph(main, ChainMap(), inline_data, is_main=True)
        if not main.output:
            raise InvalidModelError(f"The model has no outputs. {_AGAIN}")
        for value in main.input:
            _check_type(value, "input", required=True)
        self._in_function = True
        for function in self._model.functions:
            require_text(*function.input, *function.output, *function.attribute)
            scope: _Scope = ChainMap(_declare({}, function.input))
            self._attributes(function.attribute_proto, ChainMap(), f"function '{function.name}'")
            self._nodes(function, scope)
            _require_outputs(function.output, scope, f"function '{function.name}'")
        self._weights.require_files()

    def _graph(
        self, graph: onnx.GraphProto, outer: _Scope, data: Mapping[int, ByteRange], *, is_main: bool = False
    ) -> set[str]:
        """Returns the names that the graph captures from outside."""
        weights = self._initializers(graph, data)
        # In a body the inputs go by position, and since IR 4 a weight of the same name is a mere default.
        if is_main or self._model.ir_version < 4:
            _keep(graph.input, [value.name not in weights for value in graph.input])
        inputs = [value.name for value in graph.input]
        if not weights.isdisjoint(inputs):
            shadowed = weights.intersection(inputs)
            _keep(graph.initializer, [tensor.name not in shadowed for tensor in graph.initializer])
        scope = outer.new_child(dict.fromkeys(weights, _NO_NODE) | _declare({}, inputs))
        captured = self._nodes(graph, scope)
        _require_outputs([value.name for value in graph.output], scope, "model" if is_main else "subgraph")
        for value in graph.output:
            _check_type(value, "output", required=False)
        for value in graph.input:
            _check_type(value, "input", required=False)
        _type_passed_outputs(graph)
        return captured

    def _initializers(self, graph: onnx.GraphProto, data: Mapping[int, ByteRange]) -> set[str]:
        for index, tensor in enumerate(graph.initializer):
            require_text(tensor.name)
            self._weights.settle(tensor, data.get(index))
        for sparse in graph.sparse_initializer:
            require_text(sparse.values.name)
            graph.initializer.append(self._weights.densify(sparse))
        graph.ClearField("sparse_initializer")
        first: dict[str, onnx.TensorProto] = {}
        keep = []
        for tensor in graph.initializer:
            keep.append(bool(tensor.name) and tensor.name not in first)
            if tensor.name in first and not self._same(first[tensor.name], tensor):
                raise InvalidModelError(f"Two different weights are named '{tensor.name}'. {_AGAIN}")
            if tensor.name:
                first.setdefault(tensor.name, tensor)
        _keep(graph.initializer, keep)
        return set(first)

    def _same(self, one: onnx.TensorProto, other: onnx.TensorProto) -> bool:
        if (one.data_type, one.dims, one.string_data) != (other.data_type, other.dims, other.string_data):
            return False
        is_text = one.data_type == onnx.TensorProto.STRING
        return is_text or self._weights.read(one).tobytes() == self._weights.read(other).tobytes()

    def _nodes(self, body: onnx.GraphProto | onnx.FunctionProto, scope: _Scope) -> set[str]:
        local = scope.maps[0]
        nodes = list(body.node)
        for index, node in enumerate(nodes):
            _declare(local, filter(None, node.output), index)
        captured: set[str] = set()
        undescribed: set[str] = set()
        producers: list[list[int]] = []
        in_order = True
        for index, node in enumerate(nodes):
            reads = list(node.input)
            if node.attribute:
                reads += sorted(self._attributes(node.attribute, scope, f"node '{node.name}'"))
            if not self._check_operator(node):
                undescribed.update(node.output)
            sources = []
            for name in filter(None, reads):
                source = local.get(name)
                if source is None:
                    _require_defined(name, scope, node)
                    captured.add(name)
                elif source != _NO_NODE:
                    sources.append(source)
                    in_order &= source < index
            producers.append(sources)
        if not in_order:
            order = topological_order(nodes, producers)
            del body.node[:]
            body.node.extend(nodes[index] for index in order)
        _keep(body.value_info, [info.name in undescribed and _is_sound(info) for info in body.value_info])
        return captured

    def _check_operator(self, node: onnx.NodeProto) -> bool:
        """Whether a schema or a function describes the node."""
        if not node.op_type:
            raise InvalidModelError(f"The node '{node.name}' names no operator. {_AGAIN}")
        if self._functions and (function := self._functions.get((node.domain, node.op_type, node.overload))):
            if len(node.input) > len(function.input) or len(node.output) > len(function.output):
                raise InvalidModelError(
                    f"The node '{node.name}' has more inputs or outputs than the function "
                    f"'{function.name}' that it calls. {_AGAIN}"
                )
            # What the function holds may be unknown in its turn, and then the declared type is all there is.
            return all(self._signature(inner) for inner in function.node[:1000])
        if expected := self._signature(node):
            operators.check_node(node, expected, self._opsets[node.domain])
        return expected is not None

    def _signature(self, node: onnx.NodeProto) -> operators.Signature | None:
        return operators.signature(node.domain, node.op_type, self._opsets[node.domain])

    def _attributes(self, attributes: Iterable[AttributeProto], scope: _Scope, owner: str) -> set[str]:
        captured: set[str] = set()
        seen = set()
        for attribute in attributes:
            require_text(attribute.name, attribute.ref_attr_name)
            kind = attribute.type
            if not kind or attribute.name in seen or (attribute.ref_attr_name and not self._in_function):
                raise InvalidModelError(
                    f"The attribute '{attribute.name}' of the {owner} has no type, is given twice, or refers "
                    f"to a function that it is not in. {_AGAIN}"
                )
            seen.add(attribute.name)
            if attribute.ref_attr_name:
                continue
            if kind == AttributeProto.SPARSE_TENSOR:
                attribute.t.CopyFrom(self._weights.densify(attribute.sparse_tensor))
                attribute.ClearField("sparse_tensor")
                attribute.type = AttributeProto.TENSOR
                attribute.name = "value" if attribute.name == "sparse_value" else attribute.name
            elif kind in (AttributeProto.TENSOR, AttributeProto.TENSORS):
                for tensor in [attribute.t] if kind == AttributeProto.TENSOR else attribute.tensors:
                    self._weights.settle(tensor)
            elif kind in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
                for graph in [attribute.g] if kind == AttributeProto.GRAPH else attribute.graphs:
                    captured |= self._graph(graph, scope, {})
        return captured


def _declare(local: Any, names: Iterable[str], position: int = _NO_NODE) -> Any:
    for name in names:
        require_text(name)
        if not name:
            raise InvalidModelError(f"An input has no name. {_AGAIN}")
        if name in local:
            raise InvalidModelError(
                f"The tensor '{name}' is produced twice. Each tensor has one source: rename one of them."
            )
        local[name] = position
    return local


def _require_defined(name: str, scope: _Scope, node: onnx.NodeProto) -> None:
    if name not in scope:
        raise InvalidModelError(
            f"The node '{node.name}' reads the tensor {name!r}, which is undefined: no input, weight or "
            f"node gives it. {_AGAIN}"
        )


def _require_outputs(names: Iterable[str], scope: _Scope, owner: str) -> None:
    for name in names:
        if name not in scope.maps[0]:
            remedy = "Pass a tensor from outside through an Identity node." if name in scope else _AGAIN
            raise InvalidModelError(f"The output {name!r} of the {owner} is undefined in it. {remedy}")


def _keep(items: Any, wanted: list[bool]) -> None:
    """Filter a repeated field in linear time."""
    if not all(wanted):
        kept = [item for item, keep in zip(items, wanted, strict=True) if keep]
        del items[:]
        items.extend(kept)


def _type_passed_outputs(graph: onnx.GraphProto) -> None:
    """An output that is an input or a weight is one value with it, and must not overwrite its type."""
    names = {value.name for value in graph.output}
    types = {value.name: value.type for value in graph.input if value.name in names}
    for tensor in graph.initializer:
        if tensor.name in names:
            types[tensor.name] = onnx.helper.make_tensor_type_proto(tensor.data_type, list(tensor.dims))
    for value in graph.output:
        if value.name in types:
            value.type.CopyFrom(types[value.name])


def _is_sound(value: onnx.ValueInfoProto) -> bool:
    try:
        _check_type(value, "tensor", required=True)
    except InvalidModelError:
        return False
    return True


def _check_type(value: onnx.ValueInfoProto, role: str, *, required: bool) -> None:
    owner = f"The {role} '{value.name}'"
    kind = value.type
    while (case := kind.WhichOneof("value")) in ("sequence_type", "optional_type", "map_type"):
        kind = kind.map_type.value_type if case == "map_type" else getattr(kind, case).elem_type
    tensor = getattr(kind, case) if case in ("tensor_type", "sparse_tensor_type") else None
    if tensor is None or not tensor.elem_type:
        if required:
            raise InvalidModelError(f"{owner} has no type. Declare its element type and export again.")
        value.ClearField("type")
        return
    data_type(tensor.elem_type, owner)
    for dim in tensor.shape.dim:
        require_text(dim.dim_param)
        # Some exporters write -1 or an empty name for a dimension that may vary.
        if dim.dim_value < 0 or (dim.HasField("dim_param") and not dim.dim_param):
            dim.ClearField("value")
