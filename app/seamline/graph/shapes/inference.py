"""One sweep over a graph that gives each tensor a symbolic shape, and finds where data enters shapes."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from seamline.graph.edges import bodies, is_random, name_of, reads, with_nested
from seamline.graph.shapes import contents, control_flow
from seamline.graph.shapes.arguments import filtered_inputs, shape_arguments
from seamline.graph.shapes.contents import MAX_ELEMENTS, Contents, Operands
from seamline.graph.shapes.memo_keys import memo_key
from seamline.graph.shapes.observations import Observations, ObservedRuns
from seamline.graph.shapes.operators import Operators
from seamline.graph.shapes.rules import ConflictError, Fresh, Sketch
from seamline.graph.shapes.sequences import Sequences
from seamline.graph.shapes.symbols import Dim, Dims, Kind, Root, Symbols
from seamline.graph.types import is_tensor

_MEASURING = ("Shape", "Size")
_COMPARING = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Min", "Max", "Clip")
_SHAPE_ONLY = (*_MEASURING, "EyeLike")


class Level(enum.IntEnum):
    """What the contents of a tensor follow from."""

    CONSTANT = 0
    SHAPES = 1
    DATA = 2


@dataclass(frozen=True)
class DataDependency:
    """A node at which shapes begin to depend on data."""

    detail: str
    from_inputs: bool
    """The data is integers that the caller passes in, so it is known before anything runs."""


class Inference:
    def __init__(
        self,
        model: ir.Model,
        observations: Observations,
        ranges: Mapping[str, tuple[int, int]],
        followed: Collection[str],
    ) -> None:
        self.symbols = Symbols()
        self.dims: dict[ir.Value, Dims | None] = {}
        self.contents: dict[ir.Value, Contents | None] = {}
        self.levels: dict[ir.Value, Level] = {}
        self.sources: dict[ir.Node, DataDependency] = {}
        self.inherited: dict[ir.Value, ir.Node] = {}
        """For a tensor whose shape, or whose contents read from shapes, depend on data: the source."""
        self.lost_at: list[ir.Node] = []
        self.conflicts: dict[ir.Node, str] = {}
        self.depth = 0
        self.runs = ObservedRuns(observations, self.symbols)
        self._operators = Operators(model.opset_imports, self.symbols)
        self._sequences = Sequences()
        self._relevant = _shape_setting_values(model.graph, followed)
        self._memo: dict[Hashable, tuple[list[ir.TypeProtocol | None], list[Sketch]]] = {}
        self._content_memo: dict[Hashable, Contents | None] = {}
        self._shapes: dict[Dims, ir.Shape] = {}
        self._named: dict[str | None, Dim] = {}
        self._containers = {value for value in model.graph.inputs if value.type and not is_tensor(value)}
        self.varying_rank: set[ir.Value] = set()
        self._enter_inputs(model.graph, ranges)

    def walk(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.type = value.type or ir.TensorType(value.const_value.dtype)
                self._set_dims(value, tuple(value.const_value.shape.numpy()))
                self.levels[value] = Level.CONSTANT
        for node in graph:
            self._visit(node)

    def enter(self, value: ir.Value, kind: ir.TypeProtocol | None, dims: Dims | None) -> None:
        """Bind an input of a body."""
        value.type = value.type or kind
        self._set_dims(value, dims if is_tensor(value) else None)
        self.levels[value] = Level.DATA

    def contents_of(self, value: ir.Value | None) -> Contents | None:
        if value is None:
            return None
        if value not in self.contents and value.const_value is not None and value.producer() is None:
            self.contents[value] = contents.of_constant(value.const_value)
        return self.contents.get(value)

    def holds_data(self, value: ir.Value | None) -> bool:
        if value is None or self.levels.get(value, Level.DATA) < Level.DATA:
            return False
        known = self.contents_of(value)
        return known is None or self.symbols.depends_on_data(known.flat)

    def _enter_inputs(self, graph: ir.Graph, ranges: Mapping[str, tuple[int, int]]) -> None:
        named = self._named
        for value in graph.inputs:
            dims: list[Dim] = []
            for axis, dim in enumerate(value.shape or ()):
                if isinstance(dim, int) and dim >= 0:
                    dims.append(dim)
                    continue
                label = (None if isinstance(dim, int) else dim.value) or f"{value.name}[{axis}]"
                if label not in named:
                    root = Root("input", label, name_of(value), axis)
                    named[label] = self.symbols.add_root(root, ranges.get(label))
                dims.append(named[label])
            self.dims[value] = tuple(dims) if value.shape is not None and is_tensor(value) else None
            self.levels[value] = Level.DATA
            self.runs.bind_shape(name_of(value), dims)
            self._name_contents(value, "input_value")

    def _visit(self, node: ir.Node) -> None:
        nested = bool(node.attributes) and bool(bodies(node))
        inputs = reads(node)
        key = operands = None
        if nested:
            sketches, cause = control_flow.infer(self, node)
            if inner := [source for each in with_nested(node) if (source := self.sources.pop(each, None))]:
                cause = f"In its body: {inner[0].detail}"
        else:
            shapes = [None if value is None else self.dims.get(value) for value in node.inputs]
            operands = Operands(node, self.symbols, shapes, [self._wanted_contents(v) for v in node.inputs])
            key = memo_key(operands)
            sketches, cause = self._infer(operands, key), self._cause(node)
            sketches = self._sequences.infer(operands) or sketches
        if self._containers and (container := next((v for v in inputs if v in self._containers), None)):
            cause = (
                cause or f"What the input '{container.name}' holds sets the output shape of {node.op_type}."
            )
        upstream = next((self.inherited[value] for value in inputs if value in self.inherited), None)
        level = self._level(node, inputs)
        fresh: dict[int, Dim] = {}
        for output, sketch in zip(node.outputs, (*sketches, *[None] * len(node.outputs)), strict=False):
            self.levels[output] = level
            if output.name:
                self._settle(node, output, sketch, "data" if cause or upstream else "opaque", fresh)
        self._track_contents(node, operands, key)
        self._attribute(node, cause, upstream)

    def _wanted_contents(self, value: ir.Value | None) -> Contents | None:
        """Reading every bias and scale would be slow, and would make like nodes look unlike."""
        if value is None:
            return None
        integer = value.dtype is not None and value.dtype.is_integer()
        return self.contents_of(value) if integer or value in self._relevant else None

    def _infer(self, operands: Operands, key: Hashable | None) -> list[Sketch]:
        node = operands.node
        if key is not None and key in self._memo:
            types, sketches = self._memo[key]
            for output, kind in zip(node.outputs, types, strict=True):
                output.type = kind
            return sketches
        try:
            sketches = self._operators.infer(operands)
        except ConflictError as conflict:
            self.conflicts[node] = str(conflict)
            return []
        if node.domain and all(sketch is None for sketch in sketches):
            return [self._declared(output) for output in node.outputs]
        if key is not None and all(output.type is not None for output in node.outputs):
            self._memo[key] = ([output.type for output in node.outputs], sketches)
        return sketches

    def _declared(self, value: ir.Value) -> Sketch:
        """For an operator that nothing describes, the model's own word is all there is."""
        if value.shape is None:
            return None
        # An earlier analysis of this graph wrote its symbols' names in place of the author's.
        named = {str(symbol): symbol for symbol in self._named.values()} | self._named
        # A fixed size may be only that of the input that the model was traced on.
        sizes = [dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape]
        fixed = [Fresh(estimate=size) if size is None or self.symbols.roots else size for size in sizes]
        return [
            named.get(getattr(dim, "value", ""), own) for dim, own in zip(value.shape, fixed, strict=True)
        ]

    def _cause(self, node: ir.Node) -> str | None:
        for value in filtered_inputs(node):
            if self.levels.get(value) == Level.DATA:
                return f"How many results {node.op_type} gives depends on the contents of '{value.name}'."
        for value in shape_arguments(node):
            if self.holds_data(value):
                return f"The contents of '{value.name}' set the output shape of {node.op_type}."
        return None

    def _level(self, node: ir.Node, inputs: Sequence[ir.Value]) -> Level:
        if node.op_type in _SHAPE_ONLY and not node.domain:
            return Level.SHAPES
        level = max((self.levels.get(value, Level.DATA) for value in inputs), default=Level.CONSTANT)
        # An operator from another domain may be random, or keep state.
        return Level.DATA if level < Level.DATA and (node.domain or is_random(node)) else level

    def _settle(
        self, node: ir.Node, output: ir.Value, sketch: Sketch, kind: Kind, fresh: dict[int, Dim]
    ) -> None:
        name = name_of(output)
        if output.type is not None and not is_tensor(output):
            self.dims[output] = None
            if self._sequences.mixes_ranks(output) or self._may_vary_rank(node):
                self.varying_rank.add(output)
            return
        if sketch is None and self._may_vary_rank(node):
            self.varying_rank.add(output)
        if self.runs.observations and not self.depth:
            if output not in self.varying_rank:
                sketch = self.runs.correct(name, sketch, by_data=kind == "data")
            output.type = output.type or self.runs.type_of(name)
        lost = sketch is None and all(map(self._is_described, node.inputs))
        dims: list[Dim] = []
        for axis, dim in enumerate(sketch or ()):
            if isinstance(dim, Fresh):
                if id(dim) not in fresh:
                    root = Root(kind, f"{name}[{axis}]", name, axis, dim.limit, dim.estimate)
                    fresh[id(dim)] = self.symbols.add_root(root)
                    lost = lost or (kind == "opaque" and dim.limit is None)
                dims.append(fresh[id(dim)])
            else:
                dims.append(self.symbols.canonical(dim))
        if fresh:
            self.runs.bind_shape(name, dims)
        if lost and not self.depth and node not in self.lost_at[-1:]:
            self.lost_at.append(node)
        self._set_dims(output, None if sketch is None else tuple(dims))

    def _may_vary_rank(self, node: ir.Node) -> bool:
        """For an output of unknown rank: whether runs that agree on one may have done so by chance."""
        if node.op_type == "Squeeze" and not shape_arguments(node) and not node.attributes:
            return True
        lengths = (dim for value in shape_arguments(node) for dim in self.dims.get(value) or ())
        if not all(isinstance(dim, int) for dim in lengths):
            return True
        inner = (value for body in bodies(node) for value in body.outputs)
        return not self.varying_rank.isdisjoint((*reads(node), *inner))

    def _is_described(self, value: ir.Value | None) -> bool:
        return value is None or self.dims.get(value) is not None or bool(value.type and not is_tensor(value))

    def _set_dims(self, value: ir.Value, dims: Dims | None) -> None:
        self.dims[value] = dims
        if dims is not None and dims not in self._shapes:
            self._shapes[dims] = ir.Shape([self.symbols.to_ir(dim) for dim in dims], frozen=True)
        value.shape = None if dims is None else self._shapes[dims]

    def _track_contents(self, node: ir.Node, operands: Operands | None, key: Hashable | None) -> None:
        for index, output in enumerate(node.outputs):
            if output not in self._relevant or (sizes := self._small_shape(output)) is None:
                # A loop's body is walked again with less known.
                self.contents.pop(output, None)
                continue
            known = None
            if operands is not None and index == 0:
                if key is None or (key, sizes) not in self._content_memo:
                    self._content_memo[key, sizes] = contents.compute(operands, sizes)
                known = self._content_memo[key, sizes]
            self.contents[output] = known
            if known is None:
                by_data = self.levels[output] == Level.DATA or any(v in self.inherited for v in reads(node))
                self._name_contents(output, "computed_value" if by_data else "opaque_value")

    def _name_contents(self, value: ir.Value, kind: Kind) -> None:
        """Give each element of an integer tensor that sets a shape a symbol of its own."""
        sizes = self._small_shape(value)
        if (
            value in self._relevant
            and sizes is not None
            and value.dtype is not None
            and value.dtype.is_integer()
        ):
            name = name_of(value)
            items = [
                self.symbols.add_root(Root(kind, name, name, index)) for index in range(math.prod(sizes))
            ]
            self.contents[value] = contents.as_contents(items, sizes)
            self.runs.bind_contents(name, items)

    def _small_shape(self, value: ir.Value) -> tuple[int, ...] | None:
        dims = self.dims.get(value)
        small = (
            dims is not None and all(isinstance(dim, int) for dim in dims) and math.prod(dims) <= MAX_ELEMENTS
        )
        return dims if small else None

    def _attribute(self, node: ir.Node, cause: str | None, upstream: ir.Node | None) -> None:
        if cause is None and upstream is None:
            return
        for output in node.outputs:
            dims = self.dims.get(output)
            if output.name and (dims is None or self.symbols.depends_on_data(dims)):
                self.inherited[output] = node if cause else upstream  # type: ignore[assignment]
                if cause:
                    self.sources[node] = DataDependency(cause, self._set_by_inputs(node))
            elif upstream is not None and self.levels[output] == Level.SHAPES:
                known = self.contents.get(output)
                if known is None or self.symbols.depends_on_data(known.flat):
                    self.inherited[output] = upstream

    def _set_by_inputs(self, node: ir.Node) -> bool:
        arguments = [self.contents_of(value) for value in shape_arguments(node) if self.holds_data(value)]
        if not arguments or bodies(node) or any(known is None for known in arguments):
            return False
        items = (item for known in arguments if known is not None for item in known.flat)
        roots = {root for item in items for root in self.symbols.roots_of(item)}
        return all(self.symbols.roots[root].kind != "computed_value" for root in roots)


def _shape_setting_values(graph: ir.Graph, followed: Collection[str]) -> set[ir.Value]:
    """Shape arguments, conditions and comparisons of sizes, and what those are computed from."""
    stack = [value for value in graph.inputs if value.name in followed]
    if followed:
        stack += [value for node in graph for value in node.outputs if value.name in followed]
    sizes: set[ir.Value] = set()
    for node in graph.all_nodes():
        stack.extend(shape_arguments(node))
        if node.op_type in _MEASURING:
            sizes.update(node.outputs)
        elif node.op_type in contents.RULES and all(
            value is None or value in sizes or value.const_value is not None for value in node.inputs
        ):
            sizes.update(node.outputs)
            stack.extend(node.outputs if node.op_type in _COMPARING else ())
        if node.op_type in ("If", "Loop"):
            stack.extend(value for value in node.inputs[:2] if value is not None)
    found: set[ir.Value] = set()
    while stack:
        if (value := stack.pop()) not in found:
            found.add(value)
            producer = value.producer()
            if (
                producer is not None
                and producer.op_type in contents.RULES
                and producer.op_type not in _MEASURING
            ):
                stack.extend(operand for operand in producer.inputs if operand is not None)
    return found
