"""Removing the nodes and weights that no output depends on."""

from __future__ import annotations

import onnx_ir as ir

from seamline.graph.edges import bodies
from seamline.graph.simplify.ledger import Ledger, detach


def prune(graph: ir.Graph, ledger: Ledger) -> None:
    """The graph must be sorted. Recursion follows nesting, which loading has bounded."""
    dead = []
    for node in reversed(graph):
        if not any(value.is_graph_output() or value.uses() for value in node.outputs):
            ledger.note_inputs(node)
            detach(node)
            dead.append(node)
        elif node.attributes:
            for body in bodies(node):
                prune(body, ledger)
    graph.remove(dead)
    for name, value in list(graph.initializers.items()):
        if not (value.is_graph_output() or value.is_graph_input() or value.uses()):
            del graph.initializers[name]
