"""Running the working model to see the shapes that inference cannot prove."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from seamline.errors import ExecutionError
from seamline.graph.analysis import Analysis
from seamline.graph.edges import name_of
from seamline.graph.shapes.contents import MAX_ELEMENTS
from seamline.graph.shapes.observations import Observation
from seamline.graph.types import is_tensor
from seamline.pipeline.cpu.sessions import SHAPE_OF, CpuSessions, Tensors


@dataclass(frozen=True)
class Watch:
    """What to record of a run, beside the outputs."""

    tensors: Sequence[str] = ()
    shapes: Sequence[str] = ()

    def among(self, names: Container[str | None]) -> Watch:
        return Watch(
            [name for name in self.tensors if name in names], [name for name in self.shapes if name in names]
        )


def to_observe(analysis: Analysis) -> Watch:
    """Every shape, the contents of what sets a shape in an unknown way, and what has no type."""
    made = [value for node in analysis.model.graph for value in node.outputs if value.name]
    named = {root.tensor for root in analysis.symbols.roots.values() if root.is_value}
    return Watch(
        [name_of(value) for value in made if value.name in named or value.type is None],
        [name_of(value) for value in made if is_tensor(value)],
    )


def observe(analysis: Analysis, cases: Sequence[Tensors], sessions: CpuSessions) -> list[Observation]:
    """A case that does not run is left out here; verification reports it."""
    watch, observations = to_observe(analysis), []
    with contextlib.suppress(ExecutionError):
        session = sessions.open(analysis.model, also=watch.tensors, shapes_of=watch.shapes)
        for feeds in cases:
            with contextlib.suppress(ExecutionError):
                observations.append(observation_of({**feeds, **session.run(feeds)}))
    return observations


def observation_of(results: Tensors) -> Observation:
    shapes, contents, dtypes = {}, {}, {}
    for name, array in results.items():
        if name.startswith(SHAPE_OF):
            shapes[name.removeprefix(SHAPE_OF)] = tuple(array.tolist())
        elif isinstance(array, np.ndarray):
            shapes[name], dtypes[name] = array.shape, ir.DataType.from_numpy(array.dtype)
            if array.dtype.kind in "iu" and array.size <= MAX_ELEMENTS:
                contents[name] = tuple(array.ravel().tolist())
    return Observation(shapes, contents, dtypes)
