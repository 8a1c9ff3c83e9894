"""`bundle.zip`: a manifest, and the files that it names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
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
    """The manifest comes last, so that its hashes can be computed while the files are written."""
    ordered = dict(sorted(files.items()))
    with ThreadPoolExecutor(1) as beside:
        hashes = beside.map(sha256_of, ordered.values())

        def members() -> Iterator[tuple[str, Path | bytes]]:
            nonlocal manifest
            yield from ordered.items()
            manifest = manifest.model_copy(update={"files": dict(zip(ordered, hashes, strict=True))})
            yield "manifest.json", manifest.model_dump_json(indent=2).encode()

        write_archive(path, members())
    return manifest
