"""Removing the nodes and weights that no output depends on."""

from __future__ import annotations

import onnx_ir as ir

from seamline.graph.edges import bodies
from seamline.graph.simplify.origin_tracker import OriginTracker, detach


def prune(graph: ir.Graph, tracker: OriginTracker) -> None:
    """The graph must be sorted. Recursion follows nesting, which loading has bounded."""
    dead = []
    for node in reversed(graph):
        if not any(value.is_graph_output() or value.uses() for value in node.outputs):
            tracker.note_inputs(node)
            detach(node)
            dead.append(node)
        elif node.attributes:
            for body in bodies(node):
                prune(body, tracker)
    graph.remove(dead)
    for name, value in list(graph.initializers.items()):
        if not (value.is_graph_output() or value.is_graph_input() or value.uses()):
            del graph.initializers[name]
