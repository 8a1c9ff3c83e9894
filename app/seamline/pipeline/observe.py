"""Running the working model to see the shapes that inference cannot prove."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from seamline.errors import ExecutionError
from seamline.graph.analysis import Analysis
from seamline.graph.edges import name_of
from seamline.graph.shapes.contents import MAX_ELEMENTS
from seamline.graph.shapes.observations import Observation
from seamline.graph.types import is_tensor
from seamline.pipeline.sessions import SHAPE_OF, Sessions, Tensors


def observe(analysis: Analysis, cases: Sequence[Tensors], sessions: Sessions) -> list[Observation]:
    """A case that does not run is left out here; verification reports it."""
    made = [value for node in analysis.model.graph for value in node.outputs if value.name]
    measured = [name_of(value) for value in made if is_tensor(value)]
    named = {root.tensor for root in analysis.symbols.roots.values() if root.is_value}
    exposed = [name_of(value) for value in made if value.name in named or value.type is None]
    observations = []
    with contextlib.suppress(ExecutionError):
        session = sessions.open(analysis.model, also=exposed, shapes_of=measured)
        for feeds in cases:
            with contextlib.suppress(ExecutionError):
                observations.append(_observation({**feeds, **session.run(feeds)}))
    return observations


def _observation(results: Tensors) -> Observation:
    shapes, contents, dtypes = {}, {}, {}
    for name, array in results.items():
        if name.startswith(SHAPE_OF):
            shapes[name.removeprefix(SHAPE_OF)] = tuple(array.tolist())
        elif isinstance(array, np.ndarray):
            shapes[name], dtypes[name] = array.shape, ir.DataType.from_numpy(array.dtype)
            if array.dtype.kind in "iu" and array.size <= MAX_ELEMENTS:
                contents[name] = tuple(array.ravel().tolist())
    return Observation(shapes, contents, dtypes)
