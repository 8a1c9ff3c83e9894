"""Bringing a loaded model into the one form that analysis and partitioning work on."""

from __future__ import annotations

import onnx_ir as ir

from seamline.collector import collector_paused
from seamline.graph.simplify.flatten import flatten
from seamline.graph.simplify.origin_tracker import OriginTracker
from seamline.graph.simplify.prune import prune
from seamline.graph.simplify.sweep import Sweep
from seamline.schema.config import PipelineConfig


def normalise(model: ir.Model, config: PipelineConfig, *, fold: bool) -> ir.Model:
    """A copy that shares the weights: no functions, no Constant nodes, nothing dead, no name twice.

    Each main-graph node, and each initializer that stands for nodes, has its origins. A tensor that
    survives keeps its name, and the outputs keep theirs and their order. `fold` adds what `tidy` does.
    """
    with collector_paused():
        result = flatten(model)
        prune(result.graph, OriginTracker())
        if fold:
            _simplify(result, config)
    return result


def tidy(model: ir.Model, config: PipelineConfig) -> None:
    """In place: fold constants, take constant branches, merge identical nodes, and drop what is dead.

    The model must be sorted, and its value names unique across nested graphs.
    """
    with collector_paused():
        prune(model.graph, OriginTracker())
        _simplify(model, config)


def _simplify(model: ir.Model, config: PipelineConfig) -> None:
    tracker = OriginTracker()
    sweep = Sweep(model, tracker, config.max_fold_bytes)
    sweep.run(model.graph)
    if sweep.changed:
        prune(model.graph, tracker)
        tracker.settle(model.graph)
