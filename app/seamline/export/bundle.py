"""`bundle.zip`: a manifest, and the files that it names."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from seamline.errors import SeamlineError
from seamline.export.archive import sha256_of, write_archive
from seamline.schema.manifest import Manifest


def write_bundle(path: Path, manifest: Manifest, files: Mapping[str, Path]) -> Manifest:
    """Write the bundle and return its manifest, hashes included. `files` goes by path in the bundle."""
    for partition in manifest.partitions:
        for name in (partition.onnx, partition.engine, partition.built_from):
            if name is not None and name not in files:
                raise SeamlineError(f"Partition {partition.id} names '{name}', which was not written.")
    return write_with_manifest(path, manifest, files)


def write_with_manifest(path: Path, manifest: Manifest, files: Mapping[str, Path | bytes]) -> Manifest:
    ordered = dict(sorted(files.items()))
    manifest = manifest.model_copy(
        update={"files": {name: sha256_of(file) for name, file in ordered.items()}}
    )
    write_archive(path, {"manifest.json": manifest.model_dump_json(indent=2).encode(), **ordered})
    return manifest
