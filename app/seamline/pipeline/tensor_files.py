"""Named tensors, sequences and maps in a file: a line of JSON, then the bytes of the arrays it describes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy names like 'bfloat16')
import numpy as np


def flattened(tensors: Mapping[str, Any]) -> tuple[Any, list[memoryview]]:
    """JSON data, and the bytes of its numeric arrays in order."""
    arrays = []

    def outline(value: Any) -> Any:
        if isinstance(value, dict):
            return {"map": [[key, outline(item)] for key, item in value.items()]}
        if not isinstance(value, np.ndarray | np.generic):
            return list(map(outline, value)) if isinstance(value, list) else value
        if value.dtype.kind in "OSU":
            return {"text": list(map(str, value.flat)), "shape": value.shape}
        arrays.append(value.ravel().view(np.uint8).data)
        return {"dtype": value.dtype.name, "shape": value.shape}

    return outline(dict(tensors)), arrays


def write_tensors(path: Path, tensors: Mapping[str, Any]) -> None:
    outline, arrays = flattened(tensors)
    with path.open("wb") as file:
        file.writelines((json.dumps(outline).encode(), b"\n", *arrays))


def read_tensors(path: Path) -> dict[str, Any]:
    def restored(outline: dict[str, Any]) -> Any:
        match outline:
            case {"map": items}:
                return dict(items)
            case {"text": items, "shape": shape}:
                return np.array(items, object).reshape(shape)
            case {"dtype": str(dtype), "shape": shape}:
                array = np.empty(shape, dtype)
                if file.readinto(array.ravel().view(np.uint8).data) == array.nbytes:
                    return array
        raise ValueError("The file is damaged.")

    with path.open("rb") as file:
        return dict(json.loads(file.readline(), object_hook=restored))
