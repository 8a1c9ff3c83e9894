"""Copies of a partition in which chosen nodes run in half precision, really or by emulation."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from seamline.collector import collector_paused
from seamline.graph.draft import Draft
from seamline.graph.edges import name_of
from seamline.graph.mapped import SpillFile
from seamline.graph.names import Names
from seamline.graph.simplify.constants import constant_of, initializer
from seamline.graph.simplify.flatten import flatten
from seamline.pipeline.precision.formats import Format
from seamline.pipeline.precision.slots import Slots

_FLOAT = ir.DataType.FLOAT
_SPILL_FROM = 256 << 10


class Writer:
    """Each weight is rounded once, and all copies share the result."""

    def __init__(self, model: ir.Model, half: Format) -> None:
        self._model = model
        self.half = half
        self._rounded: dict[str, ir.TensorProtocol] = {}
        self._spill: SpillFile | None = None

    def write(self, nodes: Mapping[str, Slots], *, emulate: bool) -> ir.Model:
        """With `emulate` the nodes stay FP32, and all that they read and give is rounded to half and back.

        ONNX Runtime's CPU provider computes a run of FP16 nodes in FP32 throughout, which hides overflow.
        """
        with collector_paused():
            model = flatten(self._model)
            _Edit(model.graph, nodes, self, emulate).run()
        return model

    def rounded(self, weight: ir.Value) -> ir.TensorProtocol:
        name = name_of(weight)
        if name not in self._rounded:
            assert weight.const_value is not None
            with np.errstate(all="ignore"):
                array = weight.const_value.numpy().astype(self.half.dtype.numpy())
            if array.nbytes < _SPILL_FROM:
                self._rounded[name] = ir.Tensor(array, self.half.dtype)
            else:
                self._spill = self._spill or SpillFile()
                self._rounded[name] = self._spill.keep(array)
        return self._rounded[name]


class _Edit:
    def __init__(self, graph: ir.Graph, nodes: Mapping[str, Slots], writer: Writer, emulate: bool) -> None:
        self._graph = graph
        self._slots = {node: nodes[name_of(node)] for node in graph if node.name in nodes}
        self._writer = writer
        self._half = writer.half.dtype
        self._emulate = emulate
        self._draft, self._names = Draft(graph.opset_imports.setdefault("", 13)), Names.of(graph)
        self._halves: dict[ir.Value, ir.Value] = {}

    def run(self) -> None:
        made = [node.outputs[index] for node, slots in self._slots.items() for index in slots.outputs]
        in_half = set(made)
        for node, slots in self._slots.items():
            for index in slots.inputs:
                value = node.inputs[index]
                if value is not None and value not in in_half:
                    if value not in self._halves:
                        self._halves[value] = self._to_half(value, node)
                    node.replace_input_with(index, self._halves[value])
        for value in made:
            self._to_float(value)
        for value in self._halves:
            if value.is_initializer() and not value.uses() and not value.is_graph_output():
                del self._graph.initializers[name_of(value)]

    def _cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        result = self._draft.op("Cast", value, to=int(dtype))
        result.dtype, result.shape = dtype, None if value.shape is None else value.shape.copy()
        return result

    def _to_half(self, value: ir.Value, first_user: ir.Node) -> ir.Value:
        """What the half-precision nodes read in the place of an FP32 value."""
        stem = f"{value.name}/{self._writer.half.label.lower()}"
        if constant_of(value) is None:
            result = self._cast(value, self._half)
        else:
            result = initializer(self._names.claim(stem), self._writer.rounded(value))
            self._graph.register_initializer(result)
        if self._emulate:
            result = self._cast(result, _FLOAT)
        self._graph.insert_before(first_user, self._draft.take(self._graph, self._names, stem))
        return result

    def _to_float(self, value: ir.Value) -> None:
        """Give an FP32 version of a half-precision result to those that need one."""
        users = [
            (user, index) for user, index in value.uses() if self._emulate or self._needs_fp32(user, index)
        ]
        if not self._emulate:
            value.type = ir.TensorType(self._half)
            if not users and not value.is_graph_output():
                return
        stem = name_of(value)
        wide = self._cast(self._cast(value, self._half) if self._emulate else value, _FLOAT)
        producer = value.producer()
        assert producer is not None
        self._graph.insert_after(producer, self._draft.take(self._graph, self._names, f"{stem}/fp32"))
        for user, index in users:
            user.replace_input_with(index, wide)
        if value.is_graph_output():
            value.name, wide.name = self._names.claim(f"{stem}/inner"), stem
            for index, output in enumerate(self._graph.outputs):
                if output is value:
                    self._graph.outputs[index] = wide

    def _needs_fp32(self, user: ir.Node, index: int) -> bool:
        if user in self._slots:
            return index not in self._slots[user].inputs
        return bool(user.domain) or user.op_type not in ("Shape", "Size")
