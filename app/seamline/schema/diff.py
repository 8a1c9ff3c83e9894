"""Two reports side by side."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, JsonValue

from seamline.schema.base import Frozen
from seamline.schema.manifest import Outcome
from seamline.schema.options import Kind


class Figures(Frozen):
    """What one job achieved. A figure is null where the job did not produce it."""

    model_name: str
    source_sha256: str
    kind: Kind
    engines: int
    flop_share: float
    fallback_nodes: int
    precision: str = Field(description="As achieved, not as asked.")
    verification: Outcome
    max_abs_error: float | None
    bundle_bytes: int | None = Field(description="Of the largest bundle.")
    latency_ms: float | None = Field(description="End to end, p50.")
    device: str | None = Field(description="The GPU on which the latency was measured.")


class Move(Frozen):
    """A node that both models have, and that changed its executor."""

    node: str
    op_type: str | None = Field(description="Null for a move between two backends.")
    before: str
    after: str
    reason: str | None = Field(description="Why it falls back, on the side where it does.")


class Change(Frozen):
    name: str = Field(description="A dotted path, like 'gates.max_engines'.")
    before: JsonValue
    after: JsonValue


class InterfaceChange(Frozen):
    """A difference in what the two bundles take, give or run on."""

    kind: Literal["input", "output", "range", "target"]
    name: str = Field(description="A tensor, a dimension, dimensions that go together, or a GPU.")
    before: str | None = Field(description="Null when it is new.")
    after: str | None = Field(description="Null when it is gone.")
    breaks: bool = Field(description="A caller of the earlier bundle may fail with the later one.")


class Diff(Frozen):
    before: Figures
    after: Figures
    interface: tuple[InterfaceChange, ...] = Field((), description="Those that break a caller come first.")
    moved: tuple[Move, ...]
    added_nodes: tuple[str, ...]
    removed_nodes: tuple[str, ...]
    options: tuple[Change, ...] = Field(description="The options that differ.")
    versions: tuple[Change, ...] = Field(description="The libraries whose versions differ.")
