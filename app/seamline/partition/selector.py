"""What a selector answers about a node, and about a finished group."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic import JsonValue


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
