"""How large each FP32 tensor of a partition gets on the given cases."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from seamline.graph.draft import Draft
from seamline.graph.edges import name_of
from seamline.graph.names import Names
from seamline.graph.simplify.flatten import flatten
from seamline.pipeline.cpu.sessions import CpuSession
from seamline.pipeline.precision.evidence import Feeds
from seamline.pipeline.precision.slots import is_float

_WHERE_OPSET = 9


OpenSession = Callable[[ir.Model], CpuSession]


@dataclass(frozen=True)
class Seen:
    """One tensor, case by case."""

    peaks: np.ndarray
    """The largest finite magnitude. An infinity is exact in any format."""
    sizes: np.ndarray


def observe(model: ir.Model, cases: Sequence[Feeds], open_session: OpenSession) -> dict[str, Seen]:
    """Reduced within the graph, since all of a model's tensors together would not fit in memory."""
    seen = _observe(model, cases, open_session, ())
    # Leaving out infinities doubles the work, so it is done only for the tensors that have some.
    infinite = {name for name, each in seen.items() if not np.isfinite(each.peaks).all()}
    return _observe(model, cases, open_session, infinite) if infinite else seen


def _observe(
    model: ir.Model, cases: Sequence[Feeds], open_session: OpenSession, infinite: Collection[str]
) -> dict[str, Seen]:
    probed = flatten(model)
    graph = probed.graph
    outputs = (value for node in graph for value in node.outputs)
    watched = [value for value in (*graph.inputs, *outputs) if value.name and is_float(value)]
    draft, names = Draft(probed.opset_imports.setdefault("", 13)), Names.of(graph)
    probes = {}
    for value in watched:
        finite = value
        if value.name in infinite and draft.opset >= _WHERE_OPSET:
            infinity, zero = (draft.constant(number, ir.DataType.FLOAT) for number in (np.inf, 0))
            finite = draft.op("Where", draft.op("Less", draft.op("Abs", value), infinity), value, zero)
        added = [
            *(draft.op(op, finite, keepdims=0) for op in ("ReduceMax", "ReduceMin")),
            draft.op("Size", value),
        ]
        graph.outputs.extend(added)
        # Right after its tensor, so that a session that keeps to the given order can free that at once.
        graph.insert_after(value.producer() or graph[0], draft.take(graph, names, "probe"))
        probes[name_of(value)] = list(map(name_of, added))
    session = open_session(probed)
    found = np.array(
        [[[run[n] for n in own] for own in probes.values()] for run in map(session.run, cases)], float
    )
    return {
        name: Seen(np.maximum(np.maximum(most, -least), 0), sizes)
        for name, (most, least, sizes) in zip(probes, found.transpose(1, 2, 0), strict=True)
    }
