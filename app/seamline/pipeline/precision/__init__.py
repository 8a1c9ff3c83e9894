"""Writing FP16 or BF16 into the graph of one partition. See docs/precision.md."""

from seamline.pipeline.precision.lowering import Lowered, lower

__all__ = ["Lowered", "lower"]
