"""The ranges of a model's inputs, from options and samples. Needs descriptions only, not the files."""

from __future__ import annotations

import json
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from seamline.errors import InvalidDatasetError, InvalidOptionsError, MissingRangeError, choices
from seamline.graph.sample_check import described_by_input
from seamline.schema.description import DatasetDescription
from seamline.schema.options import Options
from seamline.schema.ranges import MAX_EXTENT, DimRange, Ranges, ShapeRange, ValueRange
from seamline.schema.tensor import Source, Tensor

if TYPE_CHECKING:
    from seamline.graph.samples import Sample

# Exporters write these for "any size": two of them need not be equal.
_PLACEHOLDERS = frozenset({"?", "*", "-1", "none", "null", "unknown"})
_NUMBER = re.compile("[0-9]{1,10}")
OVERRIDABLE = frozenset(
    {"bool", "float16", "bfloat16", "float32", "float64"}
    | {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
)

Axes = tuple[int | str, ...]


@dataclass(frozen=True)
class Span:
    """The range of one symbol, and where it came from."""

    min: int
    opt: int
    max: int
    source: Source


@dataclass(frozen=True)
class InputSpace:
    tensors: tuple[Tensor, ...]
    """The inputs after overrides."""
    axes: Mapping[str, Axes]
    """For each tensor input, its sizes and symbols. Every dynamic axis has a symbol."""
    ranges: tuple[Ranges, ...]
    """What the user gave for each profile, with what it inherits."""
    spans: tuple[Mapping[str, Span], ...]
    """For each profile, the range of each symbol."""


def resolve_inputs(
    inputs: Sequence[Tensor], options: Options, dataset: DatasetDescription | None
) -> InputSpace:
    tensors = overridden(inputs, options)
    samples = described_by_input(dataset, tensors) if dataset else {}
    shapes = {
        name: {key: tuple(int(d or 0) for d in array.shape or ()) for key, array in s.items()}
        for name, s in samples.items()
    }
    axes = _name_axes(tensors, options, list(shapes.values()))
    first = Ranges(shapes=options.shapes, dims=options.dims, values=options.values)
    ranges = (first, *options.profiles)
    # Sums are not inherited, but worked out again from each profile's own terms.
    inherited = _observed([bind(axes, sample) for sample in shapes.values()]) | _declared(axes, first)
    spans = [_complete(axes, inherited | _declared(axes, given)) for given in ranges]
    _check_samples_in_range(axes, shapes, spans)
    merged = tuple(
        Ranges(shapes={**first.shapes, **own.shapes}, values={**first.values, **own.values}) for own in ranges
    )
    return InputSpace(tensors, axes, merged, tuple(spans))


def overridden(inputs: Sequence[Tensor], options: Options) -> tuple[Tensor, ...]:
    by_name = {tensor.name: tensor for tensor in inputs}
    for name, override in options.override_inputs.items():
        if name not in by_name:
            raise InvalidOptionsError(
                f"override_inputs: there is no input '{name}'. {choices(name, by_name)}"
            )
        tensor = by_name[name]
        if override.dtype is not None and not {override.dtype, tensor.dtype} <= OVERRIDABLE:
            raise InvalidOptionsError(
                f"override_inputs: '{name}' is {tensor.dtype} and cannot become '{override.dtype}'. "
                + choices(override.dtype, sorted(OVERRIDABLE))
            )
        shape = tensor.shape if override.shape is None else override.shape
        by_name[name] = Tensor(name=name, dtype=override.dtype or tensor.dtype, shape=shape)
    return tuple(by_name.values())


def _name_axes(
    tensors: Sequence[Tensor], options: Options, samples: Sequence[Mapping[str, tuple[int, ...]]]
) -> dict[str, Axes]:
    axes: dict[str, Axes] = {}
    sizes_of: dict[str, list[int]] = {}
    for tensor in tensors:
        if "<" in tensor.dtype:
            continue
        named: list[int | str] = []
        for axis, dim in enumerate(_declared_shape(tensor, options, samples)):
            own = f"{tensor.name}[{axis}]"
            if isinstance(dim, str) and dim.lower() not in _PLACEHOLDERS:
                # Samples that give one name two sizes prove that the axes are unrelated.
                sizes = [sample[tensor.name][axis] for sample in samples if tensor.name in sample]
                named.append(dim if sizes_of.setdefault(dim, sizes) == sizes else own)
            else:
                named.append(dim if isinstance(dim, int) else own)
        axes[tensor.name] = tuple(named)
    return axes


def _declared_shape(
    tensor: Tensor, options: Options, samples: Sequence[Mapping[str, tuple[int, ...]]]
) -> Sequence[int | str | None]:
    if tensor.shape is not None:
        return tensor.shape
    ranks = {len(sample[tensor.name]) for sample in samples if tensor.name in sample}
    if tensor.name in options.shapes:
        ranks.add(len(options.shapes[tensor.name].min))
    if len(ranks) > 1:
        raise InvalidDatasetError(f"The input '{tensor.name}' is given with ranks {sorted(ranks)}; use one.")
    if not ranks:
        example = {"shapes": {tensor.name: [1, 3, 224, 224]}}
        raise MissingRangeError(
            f"The input '{tensor.name}' has no shape. Send samples, or one like {json.dumps(example)}.",
            example,
        )
    return (None,) * ranks.pop()


def bind(axes: Mapping[str, Axes], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The size of each symbol, given the shapes of one set of inputs."""
    return {
        dim: size
        for name, dims in axes.items()
        for dim, size in zip(dims, shapes.get(name, ()), strict=False)
        if isinstance(dim, str)
    }


def _observed(samples: Sequence[Mapping[str, int]]) -> dict[str, Span]:
    """Leaves out each sum that the samples bear out, since it must agree with its terms at each end."""
    spans = {}
    for symbol in dict.fromkeys(symbol for sample in samples for symbol in sample):
        own = [sample for sample in samples if symbol in sample]
        if not all(sum_at(symbol, sample) == sample[symbol] for sample in own):
            sizes = [sample[symbol] for sample in own]
            spans[symbol] = Span(min(sizes), statistics.median_high(sizes), max(sizes), "observed")
    return spans


def _declared(axes: Mapping[str, Axes], given: Ranges) -> dict[str, Span]:
    symbols = _symbols(axes)
    claims: dict[str, tuple[str, DimRange]] = {}
    for symbol, bounds in given.dims.items():
        if symbol not in symbols:
            raise InvalidOptionsError(
                f"dims: no input has a dimension '{symbol}'. {choices(symbol, symbols)}"
            )
        claims[symbol] = ("dims", bounds)
    for name, shape in given.shapes.items():
        for symbol, bounds in _by_symbol(name, axes[name], shape) if name in axes else ():
            place, other = claims.setdefault(symbol, (f"shapes.{name}", bounds))
            if other != bounds:
                raise InvalidOptionsError(
                    f"The dimension '{symbol}' is {_text(other)} in {place} but {_text(bounds)} in "
                    f"shapes.{name}. Give it one range, or rename an unrelated axis with override_inputs."
                )
    return {symbol: Span(b.min, b.opt, b.max, "declared") for symbol, (_, b) in claims.items()}


def _by_symbol(name: str, dims: Axes, shape: ShapeRange) -> Iterator[tuple[str, DimRange]]:
    if len(shape.min) != len(dims):
        raise InvalidOptionsError(
            f"shapes.{name} has rank {len(shape.min)}, but the input has rank {len(dims)}: {list(dims)}."
        )
    for axis, dim in enumerate(dims):
        bounds = DimRange(min=shape.min[axis], opt=shape.opt[axis], max=shape.max[axis])
        if isinstance(dim, str):
            yield dim, bounds
        elif (bounds.min, bounds.max) != (dim, dim):
            raise InvalidOptionsError(
                f"shapes.{name} gives {_text(bounds)} for axis {axis}, which the model fixes at {dim}: "
                f"{list(dims)}. Send {dim} there, or change the input with override_inputs."
            )


def _complete(axes: Mapping[str, Axes], spans: dict[str, Span]) -> dict[str, Span]:
    for symbol in _symbols(axes):
        if symbol not in spans and (total := _sum_of(symbol, spans)):
            spans[symbol] = total
    missing = [symbol for symbol in _symbols(axes) if symbol not in spans]
    if not missing:
        return spans
    users = {name: dims for name, dims in axes.items() if set(dims) & set(missing)}
    name, dims = next(iter(users.items()))
    corners = {"min": 1, "opt": 8, "max": 32}
    by_dims = {"dims": dict.fromkeys(missing, corners)}
    by_shape = {
        "shapes": {name: {k: [d if isinstance(d, int) else v for d in dims] for k, v in corners.items()}}
    }
    listed = ", ".join(f"'{symbol}'" for symbol in missing)
    raise MissingRangeError(
        f"No range is given for the dynamic dimension{'s' if len(missing) > 1 else ''} {listed} "
        f"(of {', '.join(users)}). Send samples, or ranges like {json.dumps(by_dims)} "
        f"or {json.dumps(by_shape)}.",
        by_dims,
    )


def sum_at(symbol: str, sizes: Mapping[str, int]) -> int | None:
    """Exporters name some dimensions by a sum of products of others, like 'past + 2*length'."""
    total = 0
    for factors in _terms(symbol):
        if not all((factor in sizes and factor != symbol) or _NUMBER.fullmatch(factor) for factor in factors):
            return None
        product = 1
        for factor in factors:
            product = min(
                product * (int(factor) if _NUMBER.fullmatch(factor) else sizes[factor]), MAX_EXTENT + 1
            )
        total += product
    return total if total <= MAX_EXTENT else None


def _terms(symbol: str) -> list[list[str]]:
    return [[factor.strip() for factor in term.split("*")] for term in symbol.split("+")]


def _sum_of(symbol: str, spans: Mapping[str, Span]) -> Span | None:
    used = {factor: spans[factor] for factors in _terms(symbol) for factor in factors if factor in spans}
    low, opt, high = (
        sum_at(symbol, {name: getattr(span, end) for name, span in used.items()})
        for end in ("min", "opt", "max")
    )
    if low is None or opt is None or high is None:
        return None
    observed = any(span.source == "observed" for span in used.values())
    return Span(low, opt, high, "observed" if observed else "derived")


def _check_samples_in_range(
    axes: Mapping[str, Axes],
    shapes: Mapping[str, Mapping[str, tuple[int, ...]]],
    profiles: Sequence[Mapping[str, Span]],
) -> None:
    for sample, own in shapes.items():
        sizes = bind(axes, own)
        outside = [[s for s, size in sizes.items() if not p[s].min <= size <= p[s].max] for p in profiles]
        if all(outside):
            symbol = outside[0][0]
            name = next(name for name, dims in axes.items() if symbol in dims)
            raise InvalidDatasetError(
                f"In the sample '{sample}', '{name}' has the shape {list(own[name])}, so '{symbol}' is "
                f"{sizes[symbol]}, outside its range {_text(profiles[0][symbol])}. "
                "Widen the range or drop the sample."
            )


def check_sample_values(space: InputSpace, samples: Sequence[Sample]) -> None:
    """Unlike the other checks, this one needs the samples' contents."""
    for sample in samples:
        outside = [
            [
                (name, bounds)
                for name, bounds in given.values.items()
                if name in sample.arrays and not _holds(bounds, sample.arrays[name].ravel().tolist())
            ]
            for given in space.ranges
        ]
        if all(outside):
            name, bounds = outside[0][0]
            raise InvalidDatasetError(
                f"In the sample '{sample.name}', '{name}' holds {sample.arrays[name].ravel().tolist()[:64]}, "
                f"outside its values {list(bounds.min)}..{list(bounds.max)}. "
                "Widen the range or drop the sample."
            )


def _holds(bounds: ValueRange, items: Sequence[int]) -> bool:
    return all(low <= item <= high for low, item, high in zip(bounds.min, items, bounds.max, strict=False))


def _symbols(axes: Mapping[str, Axes]) -> list[str]:
    return list(dict.fromkeys(dim for dims in axes.values() for dim in dims if isinstance(dim, str)))


def _text(bounds: DimRange | Span) -> str:
    return str(bounds.min) if bounds.min == bounds.max else f"{bounds.min}..{bounds.max} (opt {bounds.opt})"
