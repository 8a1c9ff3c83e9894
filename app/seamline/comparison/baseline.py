"""Whether a model's outputs have to do with those of the model that it replaces.

Retrained weights are no error, so the defaults only tell related outputs from unrelated ones.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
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
    if not pairs or _variety([new for new, _ in pairs]) >= _variety([old for _, old in pairs]):
        return False
    if is_float(pairs[0][0]):
        # A narrower precision may round away what little the baseline's varied.
        return not all(np.allclose(new.astype(float), old.astype(float), 1e-2, 1e-3) for new, old in pairs)
    return are_samples and (found.top1_agreement or 0) < _LEAST_AGREEMENT_OF_ONE_LABEL


def _variety(arrays: Sequence[np.ndarray]) -> int:
    """0: one value throughout. 1: one row throughout. 2: the rows differ."""
    first = arrays[0].reshape(-1, arrays[0].shape[-1])[0]
    if all(np.all(array == first[0]) for array in arrays):
        return 0
    return 1 if all(array.shape[-1] == first.size and np.all(array == first) for array in arrays) else 2
