"""Giving a graph's rank-0 inputs and outputs the shape [1], which Triton can describe."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from seamline.graph.draft import Draft
from seamline.graph.names import Names


def lift_scalars(path: Path) -> bytes:
    """The model at `path` with the same names and no scalar at its boundary. External data stays put."""
    model = ir.load(path)
    graph = model.graph
    draft, names = Draft(model.opset_imports.setdefault("", 13)), Names.of(graph)
    for value in graph.inputs:
        if _is_scalar(value) and not value.is_initializer():
            users = tuple(value.uses())
            scalar = draft.op("Reshape", value, shape=())
            graph.insert_before(graph[0], draft.take(graph, names, "lift"))
            for node, index in users:
                node.replace_input_with(index, scalar)
            value.shape = ir.Shape([1])
    for index, value in enumerate(graph.outputs):
        if _is_scalar(value):
            lifted = draft.op("Reshape", value, shape=[1])
            graph.extend(draft.take(graph, names, "lift"))
            lifted.type, lifted.shape = value.type, ir.Shape([1])
            lifted.name, value.name = value.name, lifted.name
            graph.outputs[index] = lifted
    return bytes(ir.to_proto(model).SerializeToString())


def _is_scalar(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.rank() == 0
