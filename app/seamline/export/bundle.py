"""`bundle.zip`: a manifest, and the files that it names."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path

from seamline.errors import SeamlineError
from seamline.export.archive import Archive, Content, chunks_of, sha256_of, size_of
from seamline.isolation import in_background
from seamline.schema.manifest import Manifest


class BundleWriter:
    """The manifest comes last, so the other files can be written before the job knows how it ends."""

    def __init__(self, archive: Archive, hash_file: Callable[[Path], str] = sha256_of) -> None:
        self._archive = archive
        self._hash_file = hash_file
        self._hashes: dict[str, str | Future[str]] = {}

    def add(self, files: Mapping[str, Content]) -> None:
        """`files` goes by path in the bundle. Engines are ready last, so they come last."""
        for name in sorted(files, key=lambda name: (name.startswith("engines/"), name)):
            content = files[name]
            chunks = chunks_of(content)
            if isinstance(content, Path):
                self._hashes[name] = in_background(self._hash_file, content)
            else:
                chunks = self._hashing(name, chunks)
            self._archive.add(name, size_of(content), chunks)

    def finish(self, manifest: Manifest) -> Manifest:
        """Returns the manifest with the hashes of the files."""
        hashes = {
            name: known if isinstance(known, str) else known.result()
            for name, known in sorted(self._hashes.items())
        }
        manifest = manifest.model_copy(update={"files": hashes})
        text = manifest.model_dump_json(indent=2).encode()
        self._archive.add("manifest.json", len(text), (text,))
        self._archive.finish()
        return manifest

    def _hashing(self, name: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
        digest = hashlib.sha256()
        for chunk in chunks:
            digest.update(chunk)
            yield chunk
        self._hashes[name] = digest.hexdigest()


def write_bundle(path: Path, manifest: Manifest, files: Mapping[str, Content]) -> Manifest:
    """Write the bundle and return its manifest, hashes included. `files` goes by path in the bundle."""
    for partition in manifest.partitions:
        for name in (partition.onnx, partition.engine, partition.built_from):
            if name is not None and name not in files:
                raise SeamlineError(f"Partition {partition.id} names '{name}', which was not written.")
    return write_with_manifest(path, manifest, files)


def write_with_manifest(path: Path, manifest: Manifest, files: Mapping[str, Content]) -> Manifest:
    with Archive(path) as archive:
        writer = BundleWriter(archive)
        writer.add(files)
        return writer.finish(manifest)
