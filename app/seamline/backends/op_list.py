"""`op-list`: groups a given set of operators."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from seamline.backends.protocol import Backend
from seamline.partition.selector import Refusal
from seamline.schema.base import Items, Strict

if TYPE_CHECKING:
    import onnx_ir as ir


class OpListOptions(Strict):
    ops: Items[str] = Field(description="Like 'Conv', or with a domain 'com.microsoft::Attention'.")


class OpList(Backend):
    name = "op-list"
    summary = "Groups the operators in backend_options.ops. Builds no engines."
    options_model = OpListOptions
    options: OpListOptions

    def before_partitioning(self) -> None:
        self._ops = frozenset(self.options.ops)

    def select(self, node: ir.Node) -> Refusal | None:
        if node.op_type in self._ops or f"{node.domain or 'ai.onnx'}::{node.op_type}" in self._ops:
            return None
        return Refusal("not_listed", f"{node.op_type} is not in backend_options.ops.")
