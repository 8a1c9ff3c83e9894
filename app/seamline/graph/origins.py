"""Which nodes of the uploaded model a node or a constant stands for.

Origins live in `meta`, which is never serialised and which `Model.clone` carries along.
"""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

_KEY = "seamline.origins"


def origins(item: ir.Node | ir.Value) -> tuple[str, ...]:
    """Names of main-graph nodes in the uploaded model. An uploaded weight has none."""
    found: tuple[str, ...] = item.meta.get(_KEY, ())
    return found


def add_origins(item: ir.Node | ir.Value, names: Iterable[str]) -> None:
    item.meta[_KEY] = tuple(dict.fromkeys((*origins(item), *names)))
