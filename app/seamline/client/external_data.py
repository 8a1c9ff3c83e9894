"""Finds the files in which a model keeps its weights, by the rules of the pipeline's own reader."""

from __future__ import annotations

import sys
from pathlib import Path

from seamline.archives.members import listed, relative_name
from seamline.errors import InvalidModelError
from seamline.graph.reading import archive
from seamline.graph.reading.external import external_locations
from seamline.schema.config import PipelineConfig


def external_files(model: Path) -> dict[str, Path]:
    """By their names relative to the model, sorted."""
    # Limits are the server's to apply.
    config = PipelineConfig(max_nodes=sys.maxsize, max_upload_bytes=sys.maxsize)
    source = archive.open_model_files(model, model.parent, config, neighbours=True)
    names = set()
    for location in set(external_locations(source.model, config)):
        name = relative_name(location) if isinstance(location, str) else None
        if name is None:
            raise InvalidModelError(
                f"The model names the weight file {listed([location])}, which is absolute or outside the "
                "model's folder, and is never sent. Save the model with its external data beside it."
            )
        names.add(name)
    if missing := sorted(name for name in names if source.beside(name) is None):
        raise InvalidModelError(
            f"The model keeps weights in files that are not in {model.parent}: {listed(missing)}. "
            "Put them beside the model."
        )
    return {name: model.parent / name for name in sorted(names)}
