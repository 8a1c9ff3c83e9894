"""Whether a model's outputs have to do with those of the model that it replaces.

Retrained weights are no error, so the defaults only tell related outputs from unrelated ones.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from seamline.comparison.accuracy import Tally, given_limits, tally, total
from seamline.comparison.difference import is_float
from seamline.schema.accuracy import Accuracy, AccuracyLimits, OutputAccuracy

# Unrelated outputs have a cosine near 0.
_FOR_FLOATS = AccuracyLimits(min_cosine=0.5)
# Of the way from the agreement that chance gives to full agreement.
_ABOVE_CHANCE = 0.2
# Of labels that have all become the same.
_LEAST_AGREEMENT_OF_ONE_LABEL = 0.75
_COUNT_FACTOR = 4
# An output that varies by less, relative to its size, may vary by rounding alone.
_ROUNDING = 1e-4

_Pairs = Sequence[tuple[np.ndarray, np.ndarray]]


def judge_output(
    name: str, new: Sequence[Any], old: Sequence[Any], accuracy: Accuracy | None, *, are_samples: bool
) -> OutputAccuracy:
    """`new` and `old` hold a result for each input.

    Two related models need not agree on generated inputs, so those only show that an output is constant.
    """
    tallies = list(map(tally, new, old))
    if are_samples and (limits := given_limits(accuracy, name, total(tallies))):
        return _held_to(limits, name, total(tallies))
    arrays = [(list(_arrays(a)), list(_arrays(b))) for a, b in zip(new, old, strict=True)]
    alike = [[x.shape for x in a] == [x.shape for x in b] for a, b in arrays]
    found = total(each for each, same in zip(tallies, alike, strict=True) if same)
    pairs = [
        pair for (a, b), same in zip(arrays, alike, strict=True) if same for pair in zip(a, b, strict=True)
    ]
    if _became_constant(pairs, found, are_samples):
        return _failed(name, found, "it is the same for every input, and the baseline's is not")
    if not are_samples:
        return found.figures(name)
    if not all(alike):
        return _by_count(
            name, found, *(sum(x.size for each in side for x in each) for side in zip(*arrays, strict=True))
        )
    return _held_to(_FOR_FLOATS if found.has_floats else _for_labels(pairs, found), name, found)


def _arrays(result: Any) -> Iterator[np.ndarray]:
    if isinstance(result, Mapping):
        yield np.array([result[key] for key in sorted(result)])
    elif isinstance(result, list):
        for item in result:
            yield from _arrays(item)
    elif result is not None:
        yield np.atleast_1d(result)


def _held_to(limits: AccuracyLimits, name: str, found: Tally) -> OutputAccuracy:
    figures = found.figures(name, limits)
    if figures.outcome == "passed":
        return figures
    detail = f"it has {figures.describe()}, and the least allowed is {limits.describe()}"
    return figures.model_copy(update={"detail": detail})


def _failed(name: str, found: Tally, detail: str) -> OutputAccuracy:
    return found.figures(name).model_copy(update={"outcome": "failed", "detail": detail})


def _by_count(name: str, found: Tally, new: int, old: int) -> OutputAccuracy:
    """Other weights find other detections, which no measure can pair with the earlier ones."""
    counts = f"it has {new:,} values over all samples, and the baseline's has {old:,}"
    if max(new, old) > _COUNT_FACTOR * min(new, old):
        return _failed(name, found, counts)
    detail = f"its shape depends on the data, so only its size was judged: {counts}"
    return found.figures(name).model_copy(update={"outcome": "inconclusive", "detail": detail})


def _for_labels(pairs: _Pairs, found: Tally) -> AccuracyLimits:
    """Two unrelated answers to a question of yes or no agree half the time, and two token ids hardly ever."""
    if not found.answers:
        return AccuracyLimits(min_top1_agreement=0)
    new, old = collections.Counter[Any](), collections.Counter[Any]()
    for pair in pairs:
        for counts, array in zip((new, old), pair, strict=True):
            values, times = np.unique(array, return_counts=True)
            counts.update(dict(zip(values.tolist(), times.tolist(), strict=True)))
    chance = sum(times * old[value] for value, times in new.items()) / (new.total() * old.total())
    # Among few answers, one that changed proves nothing, unless none is left that agrees.
    one = 1 / found.answers
    return AccuracyLimits(min_top1_agreement=max(one, chance + _ABOVE_CHANCE * (1 - chance) - one))


def _became_constant(pairs: _Pairs, found: Tally, are_samples: bool) -> bool:
    """Zeroed weights leave only biases, which can have a high cosine with the earlier outputs."""
    pairs = [(new, old) for new, old in pairs if new.size]
    if not pairs or _sameness([new for new, _ in pairs]) <= _sameness([old for _, old in pairs], _ROUNDING):
        return False
    if is_float(pairs[0][0]):
        # A narrower precision may round away what little the baseline's varied.
        return not all(np.allclose(a.astype(float), b.astype(float), 1e-2, 1e-3, True) for a, b in pairs)
    return are_samples and (found.top1_agreement or 0) < _LEAST_AGREEMENT_OF_ONE_LABEL


def _sameness(arrays: Sequence[np.ndarray], rtol: float = 0) -> set[str]:
    """The ways in which the results do not vary. No one axis is known to be the batch's."""

    def equal(array: np.ndarray, other: Any) -> bool:
        # NaN equals NaN: that is what normalising zeros gives.
        if array.dtype.kind == "f":
            return np.allclose(array, other, rtol, 0, equal_nan=True)
        return bool(np.all(array == other))

    def equal_by_shape(some: Iterable[np.ndarray]) -> bool:
        firsts: dict[tuple[int, ...], np.ndarray] = {}
        return all(equal(array, firsts.setdefault(array.shape, array)) for array in some)

    rows = [array.reshape(-1, array.shape[-1]) for array in arrays]
    first = rows[0][0]
    ways = {
        "one value": all(equal(each, first[0]) for each in rows),
        "one row": all(each.shape[1] == first.size and equal(each, first) for each in rows),
        "one value in each row": all(equal(each, each[:, :1]) for each in rows),
        "one item": all(equal(each, each[:1]) for each in arrays) and equal_by_shape(a[:1] for a in arrays),
        "one result": equal_by_shape(arrays),
    }
    return {way for way, holds in ways.items() if holds}
