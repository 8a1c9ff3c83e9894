"""Copying a model with its functions inlined, its constants lifted and all its names unique.

It is one pass, because a copy costs as much as all the rest, and because each value gets its final name
as it is made: renaming an initializer later would rename the tensor that it shares with the original.
"""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from seamline.errors import InvalidModelError
from seamline.graph.names import Names
from seamline.graph.origins import add_origins, origins
from seamline.graph.simplify.constants import constant_tensor, initializer, is_constant

_GRAPH, _GRAPHS = ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS
_IDENTITY_OPSET = 18


@dataclass(frozen=True)
class _Frame:
    """The main graph, or one call of a function."""

    values: dict[ir.Value, ir.Value | None] = field(default_factory=dict)
    prefix: str = ""
    arguments: Mapping[str, tuple[ir.Attr, _Frame | None]] = field(default_factory=dict)
    """The call's attributes, each with the frame that it was written in, unless it is a default."""
    results: Mapping[ir.Value, ir.Value] = field(default_factory=dict)
    """For an output of the function, a stand-in with the name and the type that the caller knows it by."""


@dataclass(frozen=True)
class _Target:
    """The graph that is being filled."""

    is_main: bool
    nodes: list[ir.Node] = field(default_factory=list)
    initializers: list[ir.Value] = field(default_factory=list)


def flatten(model: ir.Model) -> ir.Model:
    copier = _Copier(model)
    graph = copier.graph(model.graph, _Frame(), is_main=True)
    called = {function.domain for function in model.functions.values()} - copier.domains - {""}
    for function in model.functions.values():
        graph.opset_imports.update(function.opset_imports)
    graph.opset_imports.update(model.opset_imports)
    for domain in called:
        graph.opset_imports.pop(domain, None)
    if "" in copier.domains:
        graph.opset_imports.setdefault("", _IDENTITY_OPSET)
    return ir.Model(
        graph,
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        domain=model.domain,
        model_version=model.model_version,
        doc_string=model.doc_string,
        metadata_props=dict(model.metadata_props),
    )


class _Copier:
    """Recursion follows nesting and calls, which loading has bounded."""

    def __init__(self, model: ir.Model) -> None:
        self.domains: set[str] = set()
        self._main = graph = model.graph
        self._functions = model.functions
        outputs = (value for node in graph for value in node.outputs)
        self._unclaimed_values = {v.name for v in (*graph.inputs, *graph.initializers.values(), *outputs)}
        self._unclaimed_nodes = {node.name for node in graph}
        self._value_names = Names(filter(None, self._unclaimed_values))
        self._node_names = Names(filter(None, self._unclaimed_nodes))

    def graph(self, source: ir.Graph, frame: _Frame, *, is_main: bool = False) -> ir.Graph:
        target = _Target(is_main)
        inputs = [self._define(value, frame) for value in source.inputs]
        for value in source.initializers.values():
            made = (
                inputs[source.inputs.index(value)] if value.is_graph_input() else self._define(value, frame)
            )
            made.const_value = value.const_value
            if origins(value):
                add_origins(made, origins(value))
            target.initializers.append(made)
        self._nodes(source, frame, target, ())
        made_graph = ir.Graph(
            inputs,
            [result for output in source.outputs if (result := frame.values[output]) is not None],
            nodes=target.nodes,
            initializers=target.initializers,
            doc_string=source.doc_string,
            name=source.name,
        )
        made_graph.metadata_props.update(source.metadata_props)
        return made_graph

    def _like(self, value: ir.Value, frame: _Frame) -> ir.Value:
        """A new value to stand for `value`. The main graph's names have first claim."""
        if value in frame.results:
            return _copy(frame.results[value], frame.results[value].name)
        name = value.name
        if name and value.graph is self._main and name in self._unclaimed_values:
            self._unclaimed_values.remove(name)
        elif name:
            name = self._value_names.claim(frame.prefix + name)
        return _copy(value, name)

    def _define(self, value: ir.Value, frame: _Frame) -> ir.Value:
        made = frame.values[value] = self._like(value, frame)
        return made

    def _node_name(self, node: ir.Node, frame: _Frame) -> str:
        if node.name and node.graph is self._main and node.name in self._unclaimed_nodes:
            self._unclaimed_nodes.remove(node.name)
            return node.name
        return self._node_names.claim(frame.prefix + (node.name or node.op_type))

    def _nodes(self, nodes: Iterable[ir.Node], frame: _Frame, target: _Target, call: tuple[str, ...]) -> None:
        for node in nodes:
            name = self._node_name(node, frame)
            source = (call or origins(node) or (name,)) if target.is_main else ()
            if self._functions and node.op_identifier() in self._functions:
                self._inline(node, name, frame, target, source)
                continue
            attributes = [made for item in node.attributes.values() if (made := self._attribute(item, frame))]
            made_item: ir.Node | ir.Value
            if is_constant(node) and (tensor := constant_tensor(attributes)) is not None:
                output = node.outputs[0]
                if not output.name:
                    continue
                made_item = frame.values[output] = initializer(self._like(output, frame).name, tensor)
                target.initializers.append(made_item)
            else:
                self.domains.add(node.domain)
                made_item = ir.Node(
                    node.domain,
                    node.op_type,
                    [None if value is None else frame.values[value] for value in node.inputs],
                    attributes,
                    overload=node.overload,
                    outputs=[self._define(value, frame) for value in node.outputs],
                    name=name,
                )
                target.nodes.append(made_item)
            if source:
                add_origins(made_item, source)

    def _attribute(self, attribute: ir.Attr, frame: _Frame) -> ir.Attr | None:
        name = attribute.name
        if attribute.ref_attr_name is not None:
            if attribute.ref_attr_name not in frame.arguments:
                return None
            wanted = attribute.type
            attribute, home = frame.arguments[attribute.ref_attr_name]
            if attribute.type != wanted:
                raise InvalidModelError(
                    f"The call '{frame.prefix[:-1]}' gives the attribute '{attribute.name}' as "
                    f"{attribute.type.name}, and its function takes {wanted.name}. Export the model again."
                )
            frame = home or frame
        if attribute.type == _GRAPH:
            return ir.AttrGraph(name, self.graph(attribute.value, frame))
        if attribute.type == _GRAPHS:
            return ir.AttrGraphs(name, [self.graph(graph, frame) for graph in attribute.value])
        return attribute if attribute.name == name else ir.Attr(name, attribute.type, attribute.value)

    def _inline(
        self, call: ir.Node, name: str, frame: _Frame, target: _Target, source: tuple[str, ...]
    ) -> None:
        function = self._functions[call.op_identifier()]
        arguments: dict[str, tuple[ir.Attr, _Frame | None]] = {
            key: (default, None) for key, default in function.attributes.items() if default.value is not None
        }
        for key, given in call.attributes.items():
            if given.ref_attr_name is None:
                arguments[key] = (given, frame)
            elif given.ref_attr_name in frame.arguments:
                passed, home = frame.arguments[given.ref_attr_name]
                arguments[key] = (passed, home or frame)
        inner = _Frame(dict.fromkeys(function.inputs), f"{name}/", arguments)
        for formal, actual in zip(function.inputs, call.inputs, strict=False):
            inner.values[formal] = None if actual is None else frame.values[actual]
        pairs = zip(function.outputs, call.outputs, strict=False)
        wanted = [(formal, actual, self._like(actual, frame)) for formal, actual in pairs if actual.name]
        results = {formal: like for formal, _, like in reversed(wanted) if formal.producer() is not None}
        self._nodes(function, replace(inner, results=results), target, source)
        for formal, actual, like in wanted:
            value = inner.values[formal]
            if value is None:
                raise InvalidModelError(
                    f"The node '{name}' leaves out an input that its function returns. Export it again."
                )
            if results.get(formal) is not like:
                # The function returns an input, or one value twice, and the caller's name must live on.
                self.domains.add("")
                alias = self._node_names.claim(f"{name}/Identity")
                target.nodes.append(ir.Node("", "Identity", [value], outputs=[like], name=alias))
                add_origins(target.nodes[-1], source)
                value = like
            frame.values[actual] = value


def _copy(value: ir.Value, name: str | None) -> ir.Value:
    """Types and shapes are mutable, so a copy must not share them."""
    if value.type is None:
        return ir.Value(name=name)
    if isinstance(value.type, ir.TensorType):
        kind: ir.TypeProtocol = ir.TensorType(value.type.dtype, denotation=value.type.denotation)
    else:
        kind = copy.deepcopy(value.type)
    shape = None if value.shape is None else value.shape.copy()
    return ir.Value(name=name, type=kind, shape=shape, doc_string=value.doc_string)
