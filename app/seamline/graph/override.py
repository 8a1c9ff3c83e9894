"""Giving a model's inputs other shapes and types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from seamline.errors import InvalidOptionsError
from seamline.graph.draft import Draft
from seamline.graph.edges import name_of
from seamline.graph.names import Names
from seamline.graph.types import DTYPES, type_name
from seamline.schema.tensor import Tensor


def override_inputs(
    model: ir.Model, tensors: Sequence[Tensor], axes: Mapping[str, Sequence[int | str]]
) -> None:
    """In place. An input of another type is cast to the declared one on entry."""
    graph = model.graph
    reshaped = False
    for value, tensor in zip(graph.inputs, tensors, strict=True):
        if tensor.name in axes:
            reshaped = reshaped or _contradicts(value.shape, axes[tensor.name])
            value.shape = ir.Shape(axes[tensor.name])
        if tensor.dtype != type_name(value.type):
            _retype(model, value, DTYPES[tensor.dtype])
    # What the model says of its outputs followed from what it said of its inputs.
    for value in graph.outputs if reshaped else ():
        if value.producer() is not None and value.shape is not None:
            value.shape = ir.Shape([None] * len(value.shape))


def _contradicts(declared: ir.Shape | None, dims: Sequence[int | str]) -> bool:
    if declared is None:
        return False
    fixed = zip(declared, dims, strict=False)
    return len(declared) != len(dims) or any(isinstance(a, int) and a >= 0 and a != b for a, b in fixed)


def _retype(model: ir.Model, value: ir.Value, dtype: ir.DataType) -> None:
    graph = model.graph
    if value.is_graph_output():
        raise InvalidOptionsError(f"override_inputs: '{value.name}' is also an output, so its type is fixed.")
    declared, users = value.dtype or ir.DataType.UNDEFINED, tuple(value.uses())
    value.type = ir.TensorType(dtype)
    draft = Draft(model.opset_imports.setdefault("", 13))
    if users:
        cast = draft.cast(value, declared)
        for node, index in users:
            node.replace_input_with(index, cast)
        graph.insert_before(graph[0], draft.take(graph, Names.of(graph), name_of(value)))
