"""Inputs like those that people feed, for judging ranges where there are no samples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx_ir as ir

from seamline.graph.edges import name_of, reads
from seamline.pipeline.precision.evidence import EXTREME_MARGIN, NOISE_MARGIN, Feeds, RangeCase
from seamline.pipeline.precision.operands import constant, maker, operand
from seamline.pipeline.precision.slots import MOVES

_BRIGHTEST = 255
_SPECIAL = 128
"""Vocabularies keep their special tokens among so many at either end."""
_AT_THRESHOLDS = 0.01
"""At a scale that a model was not made for, a Tanh or a Softmax is a step, and a few elements sit on it."""
_TRIED_ALONE = 4
_PATCH = 8
_SIZES = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Loop": (0,),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Tile": (1,),
    "Upsample": (1,),
}
"""The operands that say how large a result is, or how long it takes."""


def probes(graph: ir.Graph, typical: Feeds, largest: Feeds, seed: int) -> Iterator[RangeCase]:
    """Variants of two inputs that the model accepts. It may reject some of them."""
    random = np.random.default_rng(seed)
    tokens, fixed = _telling_tokens(graph), _setting_sizes(graph)
    free = {name: array for name, array in typical.items() if isinstance(array, np.ndarray) and array.size}
    tokens = {name: ids for name, ids in tokens.items() if name in free}
    free = {name: array for name, array in free.items() if name not in fixed and name not in tokens}
    floats = sorted((name for name in free if free[name].dtype.kind == "f"), key=lambda n: -free[n].size)
    # Integers of the tokens' own shape are their mask or their segments, not pixels.
    token_shapes = {typical[name].shape for name in tokens}
    integers = [
        n for n, array in free.items() if array.dtype.kind in "iu" and array.shape not in token_shapes
    ]
    masks = [name for name in free if free[name].dtype.kind in "iub"]

    def varied(feeds: Feeds, names: Iterable[str], make: Callable[[str, np.ndarray], object]) -> Feeds:
        return {**feeds, **{n: np.asarray(make(n, feeds[n])).astype(feeds[n].dtype) for n in names}}

    if floats:
        unit = varied(typical, floats, lambda _, array: random.random(array.shape))
        yield RangeCase(unit, NOISE_MARGIN)
        yield RangeCase(
            varied(unit, floats, lambda _, array: _BRIGHTEST * array), EXTREME_MARGIN, _AT_THRESHOLDS
        )
    # Noise averages out in a product, and plain areas do not. A mask of 255 may turn all into NaN.
    groups = [floats, integers, *([name] for name in floats[: _TRIED_ALONE if len(floats) > 1 else 0])]
    for names in filter(None, groups):
        for make in (lambda _, a: np.full(a.shape, _BRIGHTEST), lambda _, a: _patches(a.shape, random)):
            yield RangeCase(varied(largest, names, make), EXTREME_MARGIN, may_miss=1)
    if tokens:
        special = varied(largest, tokens, lambda name, array: np.resize(tokens[name], array.shape))
        yield RangeCase(special, NOISE_MARGIN)
        for pad in (lambda _, array: _half_padded(array), lambda _, array: np.zeros_like(array)):
            yield RangeCase(varied(typical, [*tokens, *masks], pad), NOISE_MARGIN)


def _patches(shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    """Black and white, constant over short stretches of the last two axes."""
    steps = [1] * (len(shape) - 2) + [_PATCH] * min(len(shape), 2)
    coarse = random.integers(0, 2, [size // step + 1 for size, step in zip(shape, steps, strict=True)])
    places = np.ix_(*(np.arange(size) // step for size, step in zip(shape, steps, strict=True)))
    return np.asarray(_BRIGHTEST * coarse[places])


def _half_padded(array: np.ndarray) -> np.ndarray:
    width = array.shape[-1] if array.ndim else 1
    return np.asarray(array * (np.arange(width) < width / 2)).reshape(array.shape)


def _telling_tokens(graph: ir.Graph) -> dict[str, np.ndarray]:
    """For each input that picks rows of a table: the largest rows, the first and the last, taking turns."""
    found: dict[str, np.ndarray] = {}
    for node in graph:
        if node.op_type != "Gather" or node.attributes.get_int("axis"):
            continue
        table, index = constant(node.inputs[0]), node.inputs[1]
        while move := maker(index, "Cast", *MOVES - {"Where"}):
            index = move.inputs[0]
        if table is not None and table.size and table.dtype.kind == "f" and index and index.is_graph_input():
            rows = table.reshape(len(table), -1)
            largest = np.argsort(-np.maximum(rows.max(1), -rows.min(1)))[:_SPECIAL]
            first = np.arange(len(largest))
            ids = np.stack([largest, first, len(table) - 1 - first], axis=1).ravel()
            # Of two tables, the shorter says what the input may hold.
            found[name_of(index)] = min(ids, found.get(name_of(index), ids), key=np.max)
    return found


def _setting_sizes(graph: ir.Graph) -> set[str]:
    """The tensors whose contents set a size. A speed of 255 could take all the memory."""
    needed: set[ir.Value | None] = set()
    for node in reversed(graph):
        if node.op_type not in ("Shape", "Size") and not needed.isdisjoint(node.outputs):
            needed.update(reads(node))
        needed.update(operand(node, index) for index in _SIZES.get(node.op_type, ()))
    return {name_of(value) for value in needed if value is not None}
