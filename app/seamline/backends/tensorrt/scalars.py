"""Giving a graph's rank-0 inputs and outputs the shape [1], which Triton can describe."""

from __future__ import annotations

import uuid
from pathlib import Path

import numpy as np
import onnx_ir as ir


def lift_scalars(path: Path) -> bytes:
    """The model at `path` with the same names and no scalar at its boundary. External data stays put."""
    model = ir.load(path)
    graph = model.graph
    for value in graph.inputs:
        if _is_scalar(value) and not value.is_initializer():
            users = tuple(value.uses())
            target, reshape = _reshape(value, ())
            graph.insert_before(graph[0], (target, reshape))
            for node, index in users:
                node.replace_input_with(index, reshape.outputs[0])
            value.shape = ir.Shape([1])
    for index, value in enumerate(graph.outputs):
        if _is_scalar(value):
            target, reshape = _reshape(value, (1,))
            lifted = reshape.outputs[0]
            graph.extend((target, reshape))
            lifted.name, value.name = value.name, lifted.name
            graph.outputs[index] = lifted
    return bytes(ir.to_proto(model).SerializeToString())


def _is_scalar(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.rank() == 0


def _reshape(value: ir.Value, shape: tuple[int, ...]) -> tuple[ir.Node, ir.Node]:
    # Repeatable, and clear of any name in the model.
    name = f"lift_{uuid.uuid5(uuid.NAMESPACE_OID, f'{value.name}{shape}').hex}"
    constant = {"value": ir.tensor(np.array(shape, np.int64))}
    target = ir.node("Constant", [], constant, outputs=[ir.Value(name=f"{name}_shape")], name=f"{name}_shape")
    result = ir.Value(name=name, type=value.type, shape=ir.Shape(shape))
    return target, ir.node("Reshape", [value, target.outputs[0]], outputs=[result], name=name)
