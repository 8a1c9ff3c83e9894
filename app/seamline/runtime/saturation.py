"""Exact integer products on x86 CPUs without VNNI.

There ONNX Runtime adds pairs of uint8 x int8 products in 16 bits, which saturate.
Its own `session.x64quantprecision` needs the optimiser, misses some operators, and cannot load int8 x int8.
"""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np
import onnxruntime

# `y = MatMulInteger(uint8 a, int8 b)`, serialised: only a quantised model is worth importing ONNX for.
_PROBE = bytes.fromhex(
    "08083a400a1a0a01610a0162120179220d4d61744d756c496e74656765723a001201705a090a0161"
    "12040a0208025a090a016212040a02080362090a017912040a02080642040a00100d"
)
_SIGNS_OF_QUANTISATION = (b"DequantizeLinear", b"Integer", b"QLinear", b"com.microsoft")


@functools.cache
def cpu_saturates() -> bool:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(_PROBE, options, ["CPUExecutionProvider"])
    (sums,) = session.run(None, {"a": np.full((8, 8), 255, np.uint8), "b": np.full((8, 8), 127, np.int8)})
    return bool((sums != 8 * 255 * 127).any())


def without_saturation(path: Path, options: onnxruntime.SessionOptions) -> Path | bytes:
    """The model to open with `options`, which this adds to."""
    if not cpu_saturates():
        return path
    content = path.read_bytes()
    if not any(sign in content for sign in _SIGNS_OF_QUANTISATION):
        return path
    from seamline.runtime.unsigned import with_unsigned_products

    return with_unsigned_products(path, content, options)
