"""Making a model's random operators give the same numbers on every run, so that results can be compared."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from seamline.graph.draft import Draft, attributes_of
from seamline.graph.edges import RANDOM_OPS
from seamline.graph.names import Names

_SEED = 7
_TABLE_SIZE = 65_521
_FIRST_OPSET_WITH_RANGE = 11
_FIRST_OPSET_WITH_CAST_LIKE = 15


def random_nodes(model: ir.Model) -> Iterator[tuple[ir.Graph, ir.Node]]:
    """Each with the main graph or the function's body that holds it, at any depth."""
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            if not node.domain and (
                node.op_type in RANDOM_OPS or (node.op_type == "Dropout" and node.inputs[2:])
            ):
                yield graph, node


def pin_noise(model: ir.Model, opset: int) -> bool:
    """In place. Returns whether each run needs a new session.

    Normal and uniform noise is read from a table. Other operators get a seed, and a seeded operator
    starts its sequence again only in a new session, which is slow. `opset` is the uploaded model's:
    it decides for both sides of a comparison, also where a partition was raised to a later one.
    """
    seeded, names_in = False, functools.cache(Names.of)
    for outermost, node in list(random_nodes(model)):
        draft, graph, old = Draft(opset), node.graph, node.outputs[0]
        if graph is not None and (noise := _lookup(node, draft)):
            graph.insert_before(node, draft.take(graph, names_in(outermost), "noise"))
            noise.name, noise.type, noise.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(noise, replace_graph_outputs=True)
            graph.remove(node)
            continue
        seeded = True
        if "seed" not in node.attributes:
            node.attributes.add(
                (ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32)("seed", _SEED)
            )
    return seeded


def _lookup(node: ir.Node, draft: Draft) -> ir.Value | None:
    if not node.op_type.startswith("Random") or any(each.is_ref() for each in node.attributes.values()):
        return None
    given = attributes_of(node)
    like_input = bool(node.inputs) and "dtype" not in given
    if draft.opset < (_FIRST_OPSET_WITH_CAST_LIKE if like_input else _FIRST_OPSET_WITH_RANGE):
        return None
    random, low = np.random.default_rng(_SEED), given.get("low", 0)
    if "Normal" in node.op_type:
        table = random.normal(given.get("mean", 0), abs(given.get("scale", 1)), _TABLE_SIZE)
    else:
        table = low + (given.get("high", 1) - low) * random.random(_TABLE_SIZE)
    op = draft.op

    def constant(contents: Any, dtype: type = np.int64) -> ir.Value:
        # A node, since a function has no initializers.
        return op("Constant", value=ir.Tensor(np.array(contents, dtype)))

    shape = op("Shape", node.inputs[0]) if node.inputs else constant(given["shape"])
    places = op("Range", constant(0), op("ReduceProd", shape, keepdims=0), constant(1))
    flat = op("Gather", constant(table, np.float32), op("Mod", places, constant(_TABLE_SIZE)))
    noise = op(
        "Reshape", flat, shape, **({"allowzero": 1} if draft.opset >= _FIRST_OPSET_WITH_CAST_LIKE else {})
    )
    if like_input:
        return op("CastLike", noise, node.inputs[0])
    return op("Cast", noise, to=given.get("dtype", int(ir.DataType.FLOAT)))
