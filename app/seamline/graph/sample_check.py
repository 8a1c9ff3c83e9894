"""Whether samples fit a model, from descriptions alone. Imports neither NumPy nor ONNX."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

from seamline.errors import InvalidDatasetError, choices
from seamline.schema.description import DatasetDescription
from seamline.schema.tensor import Tensor

T = TypeVar("T")

SINGLE_SAMPLE = "sample"

_UNNAMED = re.compile(r"input_([0-9]{1,9})\.pb")
_OPTIONAL = "optional<"
# For each kind of input, the kinds of array that may hold the same values. Reading checks that they do.
_CONVERTIBLE = {
    "bool": ("bool", "int"),
    "int": ("bool", "int"),
    "float": ("int", "float"),
    "complex": ("complex",),
    "string": ("string",),
}


def element_type(dtype: str) -> str:
    return dtype[len(_OPTIONAL) : -1] if dtype.startswith(_OPTIONAL) else dtype


def by_input(samples: Mapping[str, Mapping[str, T]], inputs: Sequence[Tensor]) -> dict[str, dict[str, T]]:
    """The same arrays under the names of the model's inputs, which a dataset alone cannot always tell.

    An unnamed `input_K.pb` is the K-th input, and `first/encoder/x.npy` may be the input `encoder/x` of the
    sample `first`. An array that fits no input keeps its name.
    """
    names = {tensor.name for tensor in inputs}
    paths = {name.lstrip("/"): name for name in names if "/" in name}
    found: dict[str, dict[str, T]] = {}
    for sample, arrays in samples.items():
        complete = names <= arrays.keys()
        for given, array in arrays.items():
            owner, name = (sample, given) if complete else _as_path(sample, given, paths)
            if name not in names and (match := _UNNAMED.fullmatch(name)) and int(match[1]) < len(inputs):
                name = inputs[int(match[1])].name
            if name in found.setdefault(owner, {}):
                raise InvalidDatasetError(f"The sample '{owner}' has two arrays for the input '{name}'.")
            found[owner][name] = array
    return found


def _as_path(sample: str, name: str, inputs: Mapping[str, str]) -> tuple[str, str]:
    parts = [*sample.split("/"), name] if inputs else []
    for at in range(len(parts)):
        if (path := "/".join(parts[at:])) in inputs:
            return "/".join(parts[:at]) or SINGLE_SAMPLE, inputs[path]
    return sample, name


def described_by_input(dataset: DatasetDescription, inputs: Sequence[Tensor]) -> dict[str, dict[str, Tensor]]:
    return by_input({s.name: {array.name: array for array in s.arrays} for s in dataset.samples}, inputs)


def check_samples(dataset: DatasetDescription, inputs: Sequence[Tensor]) -> None:
    """Refuse a missing or extra name, a wrong rank or fixed dimension, and a type that cannot convert."""
    expected = {tensor.name: tensor for tensor in inputs}
    for sample, arrays in described_by_input(dataset, inputs).items():
        _check_names(sample, arrays, expected)
        for name, array in arrays.items():
            if fault := _type_fault(array, expected[name]) or _shape_fault(array, expected[name]):
                raise InvalidDatasetError(f"In the sample '{sample}', the array '{name}' {fault}.")


def _check_names(sample: str, given: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    missing = [
        name for name, t in expected.items() if name not in given and not t.dtype.startswith(_OPTIONAL)
    ]
    extra = [name for name in given if name not in expected]
    faults = [f"has no array for the input {_quoted(missing)}"] if missing else []
    if extra:
        faults.append(f"has the array {_quoted(extra)}, which the model does not take")
    if faults:
        hint = f" {choices(extra[0], expected)}" if extra else ""
        raise InvalidDatasetError(
            f"The sample '{sample}' {', and '.join(faults)}. Save one array per input under the "
            f"input's name.{hint}"
        )


def _quoted(names: list[str]) -> str:
    return ", ".join(f"'{name}'" for name in names[:20]) + (" and more" if len(names) > 20 else "")


def _kind(dtype: str) -> str:
    return next((kind for kind in _CONVERTIBLE if dtype.lstrip("u").replace("bf", "f").startswith(kind)), "")


def _type_fault(array: Tensor, wanted: Tensor) -> str | None:
    dtype = element_type(wanted.dtype)
    if not _kind(dtype):
        return f"stands for an input of type {dtype}, which an array cannot hold. Leave out the samples"
    if _kind(array.dtype) not in _CONVERTIBLE[_kind(dtype)]:
        return f"is {array.dtype}, and the model takes {dtype}. Save it as {dtype}"
    return None


def _shape_fault(array: Tensor, wanted: Tensor) -> str | None:
    if wanted.shape is None or array.shape is None:
        return None
    shapes = f"has the shape {list(array.shape)}, and the model takes {_shown(wanted.shape)}"
    if len(array.shape) != len(wanted.shape):
        remedy = "Add the batch dimension" if len(array.shape) + 1 == len(wanted.shape) > 1 else "Reshape it"
        return f"{shapes}: rank {len(array.shape)} for rank {len(wanted.shape)}. {remedy}"
    for axis, (size, fixed) in enumerate(zip(array.shape, wanted.shape, strict=True)):
        if isinstance(fixed, int) and size != fixed:
            return f"{shapes}. Dimension {axis} must be {fixed}"
    return None


def _shown(shape: Sequence[int | str | None]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
