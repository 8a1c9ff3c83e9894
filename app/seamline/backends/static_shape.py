"""`static-shape`: groups everything on either side of the nodes where shapes begin to depend on data."""

from __future__ import annotations

from typing import TYPE_CHECKING

from seamline.backends.protocol import Backend
from seamline.partition.selector import Refusal, Review

if TYPE_CHECKING:
    import onnx_ir as ir

    from seamline.partition.plan import Group


class StaticShape(Backend):
    name = "static-shape"
    summary = "Groups all but the operators whose output shapes depend on data. Builds no engines."

    def select(self, node: ir.Node) -> Refusal | None:
        source = self.context.analysis.sources.get(node)
        return Refusal("data_dependent_shape", source.detail) if source else None

    def review(self, group: Group) -> Review:
        """Memory can be planned ahead where every shape is known once the model's input shapes are."""
        analysis = self.context.analysis
        values = [*group.inputs, *(value for node in group.nodes for value in node.outputs if value.name)]
        classes = {analysis.shape_class(value) for value in values}
        worst = next(
            name for name in ("data_dependent", "unknown", "input_dependent", "static") if name in classes
        )
        return Review(metadata={"shapes": worst, "memory_plannable": worst in ("static", "input_dependent")})
