"""Finding the dimension that is to blame when the model cannot run at an end of its range."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence

from seamline.errors import InvalidOptionsError
from seamline.pipeline.ranges.inputs import InputSpace
from seamline.pipeline.reference.points import Point, Sizes, Space, describe

# Where nothing in the range runs, these show whether the range is the cause.
_COMMON_SIZES = (1, 8, 32)
_MOST_DIMENSIONS_TRIED = 8


def refusal(
    end: Point, error: str, accepted: Sequence[Sizes], runs: Callable[[Sizes], bool], inputs: InputSpace
) -> InvalidOptionsError | None:
    """`accepted` are sizes that are known to run. None if no size runs, so the range is not at fault."""
    space, bad = end.profile, end.choices[0]
    causes = (_limit(space, bad, key, size, runs) for key, size in _changes(space, bad, accepted))
    cause = next(filter(None, causes), "")
    if not cause and not accepted:
        return None
    sentences = [f"The model cannot run at the {end.name} of its range ({describe(bad)}).", cause, error]
    sentences.append("Give a range that the model can run.")
    for key in space.sums:
        users = ", ".join(f"'{name}'" for name, axes in inputs.axes.items() if key in axes)
        sentences.append(
            f"The size of {users} was read from the name of its dimension '{key}'. "
            "If that name misleads, give the dimension a range in dims."
        )
    return InvalidOptionsError(" ".join(filter(None, sentences)))


def _changes(space: Space, bad: Sizes, accepted: Sequence[Sizes]) -> Iterator[tuple[str, int]]:
    keys = [key for key in bad if key not in space.sums and space.alike(key)[0] == key]
    for key in keys[:_MOST_DIMENSIONS_TRIED]:
        sizes = [good[key] for good in accepted[:2] if key in good] if accepted else _COMMON_SIZES
        yield from ((key, size) for size in dict.fromkeys(sizes) if size != bad[key])


def _limit(space: Space, bad: Sizes, key: str, good: int, runs: Callable[[Sizes], bool]) -> str | None:
    """Where the model stops running as `key` alone goes from `good` to its bad size."""
    for keys in dict.fromkeys(((key,), *((other,) for other in space.alike(key)), tuple(space.alike(key)))):

        def fails(size: int, keys: tuple[str, ...] = keys) -> bool:
            return not runs(space.moved(bad, dict.fromkeys(keys, size)))

        if not fails(good):
            sizes = range(good, bad[key], 1 if good < bad[key] else -1)
            last = sizes[bisect.bisect_left(sizes, True, lo=1, key=fails) - 1]
            names = " and ".join(f"'{name}'" for name in keys)
            return f"It runs with {names} at {last}, but not at {last + sizes.step}."
    return None
