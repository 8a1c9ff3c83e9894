"""A plan: which nodes run where, and why the rest fall back. Making one changes no graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir
from pydantic import JsonValue

from seamline.errors import SeamlineError
from seamline.graph.edges import reads
from seamline.graph.extract import Region
from seamline.partition.selector import Refusal
from seamline.schema.manifest import REMAINDER


@dataclass(frozen=True, eq=False)
class Group(Region):
    """The nodes of one partition."""

    executor: str
    repeated: frozenset[ir.Node] = frozenset()
    """Those of `nodes` that belong to another group, and are computed here again."""
    metadata: Mapping[str, JsonValue] = field(default_factory=dict)
    shape_inputs: frozenset[str] = frozenset()

    @property
    def accelerated(self) -> bool:
        return self.executor != REMAINDER

    @property
    def own_nodes(self) -> list[ir.Node]:
        return [node for node in self.nodes if node not in self.repeated]


@dataclass(frozen=True, eq=False)
class Plan:
    groups: tuple[Group, ...]
    """In an order that can run."""
    refusals: Mapping[ir.Node, Refusal]
    """For each node that no backend has."""


def check_groups(graph: ir.Graph, groups: tuple[Group, ...]) -> None:
    """Each node has one home, each group runs on what earlier ones gave, and the outputs are made."""
    known = set(graph.inputs)
    homes = [node for group in groups for node in group.own_nodes]
    sound = len(homes) == len(set(homes)) == len(graph)
    for group in groups:
        local = {*group.inputs, *group.constants}
        sound = sound and known.issuperset(group.inputs)
        for node in group.nodes:
            sound = sound and local.issuperset(reads(node))
            local.update(node.outputs)
        sound = sound and local.issuperset(group.outputs) and known.isdisjoint(group.outputs)
        known.update(group.outputs)
    if not (sound and known.issuperset(graph.outputs)):
        raise SeamlineError("Seamline made a plan that cannot run. Please report this, with the model.")
