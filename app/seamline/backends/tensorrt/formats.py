"""The number formats that older GPUs lack. Given no target, the builder leaves those GPUs out in silence."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from seamline.graph.edges import with_nested
from seamline.nvidia.device import capability_number
from seamline.partition.selector import Refusal

# The first compute capability with each, from NVIDIA's support matrix.
_TYPES = {
    ir.DataType.BFLOAT16: 80,
    ir.DataType.INT4: 80,
    ir.DataType.FLOAT8E4M3FN: 89,
    ir.DataType.FLOAT4E2M1: 100,
    ir.DataType.FLOAT8E8M0: 100,
}
# TensorRT's own operators name their format, and ONNX does not know the types of their results.
_OPERATORS = {"TRT_INT4": 80, "TRT_FP8": 89, "TRT_FP4": 100, "TRT_MXFP8": 100}


def oldest_capability(nodes: Iterable[ir.Node]) -> int:
    """The oldest compute capability, like 89, that has every format of these nodes. 0 stands for any."""
    return max((need for node in nodes for inner in with_nested(node) for need in _needs(inner)), default=0)


def lacking_format(node: ir.Node, targets: Sequence[str]) -> Refusal | None:
    """A job has one plan, so its oldest target decides."""
    target = min(targets, key=capability_number, default=None)
    if target is None or capability_number(target) >= (oldest := oldest_capability([node])):
        return None
    return Refusal(
        "unsupported_type", f"Its number format needs sm{oldest} or later, and a target is {target}."
    )


def _needs(node: ir.Node) -> Iterator[int]:
    yield from (first for prefix, first in _OPERATORS.items() if node.op_type.startswith(prefix))
    for value in (*node.inputs, *node.outputs):
        if value is not None and value.dtype in _TYPES:
            yield _TYPES[value.dtype]
