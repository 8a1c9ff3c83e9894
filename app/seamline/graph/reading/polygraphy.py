"""The inputs that Polygraphy saves: JSON in which each array is an .npy file in base64."""

from __future__ import annotations

import base64
import io
import json
from typing import Any

from seamline.archives import npz
from seamline.errors import InvalidDatasetError
from seamline.graph.reading.sample_files import HOW


def iterations(data: bytes, what: str) -> list[dict[str, dict[str, Any]]] | None:
    """A file holds a list of iterations, or one. None for a file of outputs."""
    document = json.loads(data)
    if isinstance(document, dict) and document.get("polygraphy_class") == "RunResults":
        return None
    found = document if isinstance(document, list) else [document]
    if not found or not all(map(_is_iteration, found)):
        raise InvalidDatasetError(f"{what} is JSON, but not inputs as Polygraphy saves them. {HOW}")
    return found


def _is_iteration(feeds: Any) -> bool:
    return (
        isinstance(feeds, dict)
        and bool(feeds)
        and all(isinstance(value, dict) and "polygraphy_class" in value for value in feeds.values())
    )


def array(value: dict[str, Any], owner: str) -> npz.StoredArray:
    if not isinstance(value.get("array"), str):
        raise InvalidDatasetError(
            f"{owner} is no NumPy array. Polygraphy saves a PyTorch tensor as a pickle, which is never "
            "loaded. Save tensor.numpy()."
        )
    data = base64.b64decode(value["array"], validate=True)
    return npz.read_header(io.BytesIO(data), len(data), owner)
