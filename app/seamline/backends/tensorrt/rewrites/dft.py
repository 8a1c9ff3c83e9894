"""A discrete Fourier transform of a fixed, modest length as one matrix product."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from seamline.graph.draft import Draft, fixed_extent, known, operands, require
from seamline.graph.rewrite import Rule
from seamline.graph.simplify.constants import constant_of

# The matrix grows with the square of the length: 16 MiB here.
_LONGEST = 1024


def _dft(node: ir.Node, draft: Draft) -> None:
    (signal,), (asked_length, asked_axis) = operands(node, 1, 2)
    shape = known(signal.shape)
    axis = node.attributes.get_int("axis", 1 if draft.opset < 20 else -2)
    axis = (axis if asked_axis is None else int(known(constant_of(asked_axis)).numpy().item())) % len(shape)
    given, parts = fixed_extent(signal, axis), fixed_extent(signal, -1)
    require(given and parts in (1, 2) and axis < len(shape) - 1)
    inverse, onesided = node.attributes.get_int("inverse", 0), node.attributes.get_int("onesided", 0)
    length = given if asked_length is None else int(known(constant_of(asked_length)).numpy().item())
    require(given <= length <= _LONGEST and not (inverse and onesided))
    bins = length // 2 + 1 if onesided else length

    turns = np.outer(np.arange(given), np.arange(bins)) % length / length
    basis = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    # [sample, its real or imaginary part, bin, its real or imaginary part]
    images = np.stack([basis, 1j * basis][:parts], axis=1)
    matrix = np.stack([images.real, images.imag], axis=-1).reshape(given * parts, bins * 2)

    order = [*(each for each in range(len(shape) - 1) if each != axis), axis, len(shape) - 1]
    kept = [0] * (len(shape) - 2)
    rows = draft.op("Reshape", draft.op("Transpose", signal, perm=order), shape=[*kept, given * parts])
    product = draft.op("MatMul", rows, draft.constant(matrix, known(signal.dtype)))
    spectrum = draft.op("Reshape", product, shape=[*kept, bins, 2])
    draft.replace(node, draft.op("Transpose", spectrum, perm=np.argsort(order).tolist()))


DFT_AS_MATMUL = Rule(
    "dft_as_matmul", "A Fourier transform became a matrix product.", ("refused",), ("DFT",), _dft
)
