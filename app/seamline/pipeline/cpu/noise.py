"""Making a model's random operators give the same numbers on every run, so that results can be compared."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx.helper import get_attribute_value, make_attribute, make_node

from seamline.graph.edges import RANDOM_OPS

_SEED = 7
_TABLE_SIZE = 65_521
_FIRST_OPSET_WITH_RANGE = 11
_FIRST_OPSET_WITH_CAST_LIKE = 15


def pin_noise(model: onnx.ModelProto, opset: int) -> tuple[bool, bool]:
    """In place. Returns whether it changed the model, and whether each run needs a new session.

    Normal and uniform noise is read from a table. Other operators get a seed, and a seeded operator
    starts its sequence again only in a new session, which is slow. `opset` is the uploaded model's:
    it decides for both sides of a comparison, also where a partition was raised to a later one.
    """
    changed = seeded = False
    for holder in _node_holders(model):
        for position in reversed(range(len(holder.node))):
            node = holder.node[position]
            if node.domain or not (
                node.op_type in RANDOM_OPS or (node.op_type == "Dropout" and node.input[2:])
            ):
                continue
            changed = True
            if lookup := _lookup(node, opset):
                del holder.node[position]
                for step in reversed(lookup):
                    holder.node.insert(position, step)
                continue
            seeded = True
            if all(attribute.name != "seed" for attribute in node.attribute):
                node.attribute.append(
                    make_attribute("seed", _SEED if node.op_type == "Dropout" else float(_SEED))
                )
    return changed, seeded


def _lookup(node: onnx.NodeProto, opset: int) -> list[onnx.NodeProto]:
    if not node.op_type.startswith("Random") or any(attribute.ref_attr_name for attribute in node.attribute):
        return []
    given = {attribute.name: get_attribute_value(attribute) for attribute in node.attribute}
    like_input = bool(node.input) and "dtype" not in given
    if opset < (_FIRST_OPSET_WITH_CAST_LIKE if like_input else _FIRST_OPSET_WITH_RANGE):
        return []
    random = np.random.default_rng(_SEED)
    if "Normal" in node.op_type:
        table = random.normal(given.get("mean", 0), abs(given.get("scale", 1)), _TABLE_SIZE)
    else:
        table = given.get("low", 0) + (given.get("high", 1) - given.get("low", 0)) * random.random(
            _TABLE_SIZE
        )
    steps: list[onnx.NodeProto] = []

    def op(op_type: str, *inputs: str, **attributes: Any) -> str:
        steps.append(
            make_node(op_type, inputs, [f"{node.output[0]}/seamline.noise.{len(steps)}"], **attributes)
        )
        return str(steps[-1].output[0])

    def constant(contents: Any, dtype: type = np.int64) -> str:
        return op("Constant", value=onnx.numpy_helper.from_array(np.array(contents, dtype)))

    shape = op("Shape", node.input[0]) if node.input else constant(given["shape"])
    places = op("Range", constant(0), op("ReduceProd", shape, keepdims=0), constant(1))
    flat = op("Gather", constant(table, np.float32), op("Mod", places, constant(_TABLE_SIZE)))
    noise = op("Reshape", flat, shape, **({"allowzero": 1} if opset >= _FIRST_OPSET_WITH_CAST_LIKE else {}))
    if like_input:
        return [*steps, make_node("CastLike", [noise, node.input[0]], node.output)]
    return [*steps, make_node("Cast", [noise], node.output, to=given.get("dtype", onnx.TensorProto.FLOAT))]


def _node_holders(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    stack: list[onnx.GraphProto | onnx.FunctionProto] = [model.graph, *model.functions]
    while stack:
        yield (holder := stack.pop())
        for attribute in (attribute for node in holder.node for attribute in node.attribute):
            if attribute.type in (attribute.GRAPH, attribute.GRAPHS):
                stack += [attribute.g] if attribute.type == attribute.GRAPH else attribute.graphs
