"""How large each FP32 tensor of a partition gets on the given cases."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx_ir as ir

from seamline.graph.edges import name_of
from seamline.graph.simplify.constants import initializer
from seamline.graph.simplify.flatten import flatten
from seamline.pipeline.precision.editor import Editor
from seamline.pipeline.precision.evidence import Feeds
from seamline.pipeline.precision.slots import is_float

_WHERE_OPSET = 9


class Session(Protocol):
    def run(self, feeds: Feeds, /) -> Feeds: ...


OpenSession = Callable[[ir.Model], Session]


@dataclass(frozen=True)
class Seen:
    """One tensor, case by case."""

    peaks: np.ndarray
    """The largest finite magnitude. An infinity is exact in any format."""
    sizes: np.ndarray


def observe(model: ir.Model, cases: Sequence[Feeds], open_session: OpenSession) -> dict[str, Seen]:
    """Reduced within the graph, since all of a model's tensors together would not fit in memory."""
    probed = flatten(model)
    graph = probed.graph
    outputs = (value for node in graph for value in node.outputs)
    watched = [value for value in (*graph.inputs, *outputs) if value.name and is_float(value)]
    editor = Editor(graph)
    infinity = initializer(editor.name("infinity"), ir.Tensor(np.array(np.inf, np.float32)))
    zero = initializer(editor.name("zero"), ir.Tensor(np.array(0, np.float32)))
    graph.register_initializer(infinity)
    graph.register_initializer(zero)
    added: list[ir.Node] = []

    def add(
        op_type: str, *inputs: ir.Value, dtype: ir.DataType = ir.DataType.FLOAT, **attributes: int
    ) -> ir.Value:
        added.append(editor.node(op_type, inputs, f"probe/{op_type}", dtype, attributes))
        return added[-1].outputs[0]

    probes = {}
    for value in watched:
        magnitude = add("Abs", value)
        if probed.opset_imports[""] >= _WHERE_OPSET:
            magnitude = add(
                "Where", add("Less", magnitude, infinity, dtype=ir.DataType.BOOL), magnitude, zero
            )
        peak, size = add("ReduceMax", magnitude, keepdims=0), add("Size", value, dtype=ir.DataType.INT64)
        graph.outputs.extend((peak, size))
        # Right after its tensor, so that a session that keeps to the given order can free that at once.
        graph.insert_after(value.producer() or graph[0], added)
        added.clear()
        probes[name_of(value)] = name_of(peak), name_of(size)
    session = open_session(probed)
    wanted = [name for pair in probes.values() for name in pair]
    results = [{name: float(found[name]) for name in wanted} for found in map(session.run, cases)]
    return {
        name: Seen(
            np.array([max(0.0, found[peak]) for found in results]), np.array([f[size] for f in results])
        )
        for name, (peak, size) in probes.items()
    }
