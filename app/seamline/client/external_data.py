"""Finds the files in which a model keeps its weights, by the rules of the pipeline's own reader."""

from __future__ import annotations

from pathlib import Path

from seamline.archives.members import listed
from seamline.errors import InvalidModelError
from seamline.graph.reading.external import external_names, file_beside


def external_files(model: Path) -> dict[str, Path]:
    """By their names relative to the model, sorted."""
    names = external_names(model)
    if missing := [name for name in names if file_beside(model.parent, name) is None]:
        raise InvalidModelError(
            f"The model keeps weights in files that are not in {model.parent}: {listed(missing)}. "
            "Put them beside the model."
        )
    return {name: model.parent / name for name in names}
