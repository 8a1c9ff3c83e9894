"""How large each FP32 tensor of a partition gets on the given cases."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx_ir as ir

from seamline.graph.draft import Draft
from seamline.graph.edges import name_of
from seamline.graph.names import Names
from seamline.graph.simplify.flatten import flatten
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
    draft, names = Draft(probed.opset_imports.setdefault("", 13)), Names.of(graph)
    infinity, zero = (draft.constant(number, ir.DataType.FLOAT) for number in (np.inf, 0))
    probes = {}
    for value in watched:
        magnitude = draft.op("Abs", value)
        if draft.opset >= _WHERE_OPSET:
            magnitude = draft.op("Where", draft.op("Less", magnitude, infinity), magnitude, zero)
        peak, size = draft.op("ReduceMax", magnitude, keepdims=0), draft.op("Size", value)
        graph.outputs.extend((peak, size))
        # Right after its tensor, so that a session that keeps to the given order can free that at once.
        graph.insert_after(value.producer() or graph[0], draft.take(graph, names, "probe"))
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
