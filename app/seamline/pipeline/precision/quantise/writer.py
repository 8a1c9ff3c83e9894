"""Copies of a partition with Q/DQ around chosen layers."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

import numpy as np
import onnx_ir as ir

from seamline.collector import collector_paused
from seamline.graph.draft import Draft
from seamline.graph.edges import name_of
from seamline.graph.names import Names
from seamline.graph.simplify.constants import initializer
from seamline.graph.simplify.flatten import flatten
from seamline.graph.simplify.origin_tracker import OriginTracker
from seamline.graph.simplify.prune import prune
from seamline.pipeline.precision.quantise.layers import Operand
from seamline.pipeline.precision.quantise.scales import QuantisedLayer, QuantisedWeight
from seamline.pipeline.precision.quantise.schemes import Scheme


def write(model: ir.Model, layers: Iterable[QuantisedLayer], scheme: Scheme) -> ir.Model:
    """`model` has the scheme's opset, and any of the layers' nodes. Each scale takes its node's type."""
    with collector_paused():
        copy = flatten(model)
        _Edit(copy.graph, scheme).run(layers)
        prune(copy.graph, OriginTracker())
    return copy


class _Edit:
    def __init__(self, graph: ir.Graph, scheme: Scheme) -> None:
        self._graph, self._scheme = graph, scheme
        self._draft, self._names = Draft(graph.opset_imports[""]), Names.of(graph)
        self._made: dict[Hashable, ir.Value] = {}

    def run(self, layers: Iterable[QuantisedLayer]) -> None:
        by_node = {layer.name: layer for layer in layers}
        biases = {each.bias[0].node: each.bias for each in by_node.values() if each.bias}
        residuals = {each.residual[0].node: each.residual for each in by_node.values() if each.residual}
        # In the graph's order, so that what several nodes share comes before the first.
        for node in list(self._graph):
            name = name_of(node)
            if layer := by_node.get(name):
                if layer.scale is not None:
                    self._quantise(node, 0, layer.scale, layer.factors)
                node.replace_input_with(1, self._weight(layer.weight, _dtype(node)))
            if name in biases:
                self._set_bias(node, *biases[name])
            if name in residuals:
                self._quantise(node, residuals[name][0].index, residuals[name][1], None)
            self._graph.insert_before(node, self._draft.take(self._graph, self._names, name))

    def _quantise(self, node: ir.Node, index: int, scale: float, factors: np.ndarray | None) -> None:
        draft, dtype, value = self._draft, _dtype(node), node.inputs[index]
        assert value is not None
        key = (value, scale, None if factors is None else factors.tobytes())
        if key not in self._made:
            if factors is not None:
                value = _like(value, draft.op("Mul", value, draft.constant(factors, dtype)), dtype)
            if dtype == ir.DataType.FLOAT16:
                scale = max(scale, float(np.finfo(np.float16).smallest_subnormal))
            given = draft.constant(scale, dtype), draft.constant(0, self._scheme.dtype)
            steps = _like(value, draft.op("QuantizeLinear", value, *given), self._scheme.dtype)
            self._made[key] = _like(value, draft.op("DequantizeLinear", steps, *given), dtype)
        node.replace_input_with(index, self._made[key])

    def _weight(self, weight: QuantisedWeight, dtype: ir.DataType) -> ir.Value:
        if (weight, dtype) not in self._made:
            draft, steps = self._draft, initializer(None, weight.values)
            draft.constants.append(steps)
            scales = draft.constant(weight.scales, dtype)
            if weight.block_size:
                result = draft.op(
                    "DequantizeLinear", steps, scales, axis=weight.axis, block_size=weight.block_size
                )
            else:
                zeros = draft.constant(np.zeros(weight.scales.shape), self._scheme.dtype)
                result = draft.op("DequantizeLinear", steps, scales, zeros, axis=weight.axis)
            self._made[weight, dtype] = _like(steps, result, dtype)
        return self._made[weight, dtype]

    def _set_bias(self, node: ir.Node, place: Operand, bias: np.ndarray) -> None:
        node.resize_inputs(max(len(node.inputs), place.index + 1))
        node.replace_input_with(place.index, self._draft.constant(bias, _dtype(node)))


def _dtype(node: ir.Node) -> ir.DataType:
    dtype = next(value.dtype for value in (*node.outputs, *node.inputs) if value and value.dtype)
    assert dtype is not None
    return dtype


def _like(source: ir.Value, result: ir.Value, dtype: ir.DataType) -> ir.Value:
    result.dtype, result.shape = dtype, None if source.shape is None else source.shape.copy()
    return result
