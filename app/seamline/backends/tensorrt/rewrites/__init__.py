"""Exact rewrites that turn what TensorRT refuses into what it accepts."""

from __future__ import annotations

from seamline.backends.tensorrt.rewrites.lift_1d import LIFT_1D
from seamline.graph.rewrite import Rule

# Where two rules match a node, the earlier one wins.
RULES: tuple[Rule, ...] = (LIFT_1D,)
