"""What the partitioner asks of whoever wants nodes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from pydantic import JsonValue

if TYPE_CHECKING:
    import onnx_ir as ir

    from seamline.partition.plan import Group


@dataclass(frozen=True)
class Refusal:
    """Why a node is not taken: a short stable `reason`, and a sentence for people."""

    reason: str
    detail: str


@dataclass(frozen=True)
class Review:
    """The verdict on a finished group. The default accepts it."""

    veto: Refusal | None = None
    """Refuses the whole group."""
    refused: Mapping[str, Refusal] = field(default_factory=dict)
    """Refuses only these nodes, by name; the rest is grouped and reviewed again."""
    metadata: Mapping[str, JsonValue] = field(default_factory=dict)
    shape_inputs: frozenset[str] = frozenset()
    """Inputs whose values, not only their shapes, must be bounded."""


class Selector(Protocol):
    @property
    def name(self) -> str: ...

    def select(self, node: ir.Node) -> Refusal | None: ...

    def join(self, producer: ir.Node, consumer: ir.Node) -> bool: ...

    def review(self, group: Group) -> Review: ...
