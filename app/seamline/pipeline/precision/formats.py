"""The two half-precision formats."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from seamline.schema.options import Precision


@dataclass(frozen=True)
class Format:
    label: str
    dtype: ir.DataType
    largest: float
    smallest_normal: float
    first_opset: int
    """From which Cast knows the type."""
    has_narrow_range: bool
    runs_on_cpu: bool

    @property
    def onnx_type(self) -> str:
        return f"tensor({self.dtype.name.lower()})"


FORMATS = {
    "fp16": Format(
        "FP16", ir.DataType.FLOAT16, 65504.0, 2.0**-14, 6, has_narrow_range=True, runs_on_cpu=True
    ),
    "bf16": Format(
        "BF16", ir.DataType.BFLOAT16, 3.3895e38, 2.0**-126, 13, has_narrow_range=False, runs_on_cpu=False
    ),
}
HALVES: dict[ir.DataType | None, Precision] = {ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}
