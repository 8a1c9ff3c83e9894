"""Whether samples fit a model, from descriptions alone. Imports neither NumPy nor ONNX."""

from __future__ import annotations

from collections.abc import Sequence

from seamline.errors import InvalidDatasetError, choices
from seamline.schema.description import DatasetDescription, SampleDescription
from seamline.schema.tensor import Tensor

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


def check_samples(dataset: DatasetDescription, inputs: Sequence[Tensor]) -> None:
    """Refuse a missing or extra name, a wrong rank or fixed dimension, and a type that cannot convert."""
    expected = {tensor.name: tensor for tensor in inputs}
    for sample in dataset.samples:
        _check_names(sample, expected)
        for array in sample.arrays:
            if fault := _type_fault(array, expected[array.name]) or _shape_fault(array, expected[array.name]):
                raise InvalidDatasetError(f"In the sample '{sample.name}', the array '{array.name}' {fault}.")


def _check_names(sample: SampleDescription, expected: dict[str, Tensor]) -> None:
    given = [array.name for array in sample.arrays]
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
            f"The sample '{sample.name}' {', and '.join(faults)}. Save one array per input under the "
            f"input's name: numpy.savez(path, **feeds).{hint}"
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
