"""A first walk over a model: its size and depth against the limits, and a name for each node."""

from __future__ import annotations

import graphlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import onnx

from seamline.archives.members import listed
from seamline.errors import InvalidModelError, LimitError
from seamline.graph.names import Names
from seamline.graph.reading.wire import too_many_nodes
from seamline.schema.config import PipelineConfig

FunctionId = tuple[str, str, str]


@dataclass
class _Body:
    """The main graph or a function, with all that is nested in it."""

    nodes: list[onnx.NodeProto] = field(default_factory=list)
    calls: list[tuple[FunctionId, int]] = field(default_factory=list)
    depth: int = 0


def subgraphs(attributes: Iterable[onnx.AttributeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in attributes:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def declared_values(model: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    """Each input, output and inner tensor that has an entry for its type, at any depth."""
    bodies: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    for body in bodies:
        if isinstance(body, onnx.GraphProto):
            yield from (*body.input, *body.output)
        yield from body.value_info
        bodies += [graph for node in body.node if node.attribute for graph in subgraphs(node.attribute)]


def require_text(*names: str | bytes) -> None:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    for name in names:
        if isinstance(name, bytes):
            raise InvalidModelError(f"The name {name[:80]!r} is not UTF-8 text. Export the model again.")


def outline(model: onnx.ModelProto, config: PipelineConfig) -> list[onnx.NodeProto]:
    """Every node of the model, each now with a name of its own and the short spelling of its domain."""
    functions: dict[FunctionId, onnx.FunctionProto] = {}
    for function in model.functions:
        require_text(function.domain, function.name, function.overload)
        if function.domain == "ai.onnx":
            function.domain = ""
        if functions.setdefault((function.domain, function.name, function.overload), function) != function:
            raise InvalidModelError(f"The function '{function.name}' is defined twice. Rename one.")
    main = _walk(model.graph.node, (), functions)
    bodies = {key: _walk(item.node, item.attribute_proto, functions) for key, item in functions.items()}
    nodes = [node for body in (main, *bodies.values()) for node in body.nodes]
    count, depth = _inlined_size(main, bodies, config)
    if max(count, len(nodes)) > config.max_nodes:
        raise too_many_nodes(config)
    if depth > config.max_nesting:
        raise LimitError(
            f"The model nests graphs and function calls {depth} deep, and the limit is {config.max_nesting}. "
            "Flatten it, or have the service's operator raise SEAMLINE_MAX_NESTING."
        )
    _name(nodes)
    return nodes


def _walk(
    nodes: Iterable[onnx.NodeProto],
    defaults: Iterable[onnx.AttributeProto],
    functions: dict[FunctionId, onnx.FunctionProto],
) -> _Body:
    body = _Body()
    queue = [(nodes, 0), *((graph.node, 1) for graph in subgraphs(defaults))]
    for members, depth in queue:
        body.depth = max(body.depth, depth)
        for node in members:
            body.nodes.append(node)
            require_text(node.domain, node.op_type, node.overload)
            if node.domain == "ai.onnx":
                node.domain = ""
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                body.calls.append((key, depth))
            if node.attribute:
                queue += [(graph.node, depth + 1) for graph in subgraphs(node.attribute)]
    return body


def _inlined_size(main: _Body, bodies: dict[FunctionId, _Body], config: PipelineConfig) -> tuple[int, int]:
    """The count of nodes and the depth that inlining would give, without doing it."""
    sizes: dict[FunctionId, tuple[int, int]] = {}

    def size(body: _Body) -> tuple[int, int]:
        count = len(body.nodes) + sum(sizes[key][0] for key, _ in body.calls)
        depth = max([body.depth, *(at + 1 + sizes[key][1] for key, at in body.calls)])
        return min(count, config.max_nodes + 1), depth

    callees = {key: [callee for callee, _ in body.calls] for key, body in bodies.items()}
    try:
        for key in graphlib.TopologicalSorter(callees).static_order():
            sizes[key] = size(bodies[key])
    except graphlib.CycleError as error:
        names = listed(name for _, name, _ in error.args[1][1:])
        raise InvalidModelError(
            f"The functions {names} call themselves in a cycle, which ONNX forbids. Write it as a Loop."
        ) from None
    return size(main)


def _name(nodes: list[onnx.NodeProto]) -> None:
    """The first bearer of a name keeps it. The main graph's nodes come first."""
    for node in nodes:
        if isinstance(given := node.name, bytes):
            node.name = given.decode(errors="replace")
    names = Names(node.name for node in nodes)
    bearers: Counter[str] = Counter()
    for index, node in enumerate(nodes):
        name = node.name
        if not name:
            node.name = names.claim(f"{node.op_type}_{index}")
        elif bearers[name]:
            node.name = names.claim(name)
        bearers[name] += 1
