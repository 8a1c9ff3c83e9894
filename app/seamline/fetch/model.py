"""Downloads a model and the weight files that it names into one folder."""

from __future__ import annotations

import importlib
import re
import threading
from collections.abc import Callable
from pathlib import Path

from seamline.archives.members import listed, relative_name
from seamline.errors import (
    DiskFullError,
    InputError,
    InvalidModelError,
    NotInstalledError,
    is_disk_full,
    shortened,
)
from seamline.fetch.origin import MissingFileError, Origin
from seamline.graph.reading.external import external_names

OnFile = Callable[[str, int, int], None]
"""Gets a file's name, its bytes so far and its size."""

# By scheme, which also names the extra: the module, its class, and the package that it needs.
_ORIGINS = {
    "hf": ("hugging_face", "Repository", "huggingface_hub"),
    "s3": ("s3", "Bucket", "boto3"),
}


def is_address(model: object) -> bool:
    """Only a string can be one: a `Path` folds the two slashes."""
    return isinstance(model, str) and re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", model) is not None


def fetch_model(address: str, folder: Path, on_file: OnFile) -> Path:
    """The model's file in `folder`, under its own name and with its external data beside it."""
    origin = _origin(address)
    parent, slash, name = origin.path.rpartition("/")
    try:
        model = _download(origin, parent + slash, name, folder, on_file)
    except MissingFileError as error:
        raise InvalidModelError(str(error)) from None
    for weights in external_names(model):
        try:
            if weights != name:
                _download(origin, parent + slash, weights, folder, on_file)
        except MissingFileError as error:
            raise InvalidModelError(f"The model keeps weights in {listed([weights])}. {error}") from None
    return model


def _origin(address: str) -> Origin:
    scheme, _, rest = address.partition("://")
    scheme = scheme.lower()
    if scheme not in _ORIGINS:
        # The rest is not repeated, as a URL may be signed.
        raise InvalidModelError(
            f"Models are fetched from hf:// and s3://, not from {shortened(scheme)}://. Download it first."
        )
    module, kind, package = _ORIGINS[scheme]
    try:
        make: Callable[[str], Origin] = getattr(importlib.import_module(f"seamline.fetch.{module}"), kind)
    except ImportError as error:
        raise NotInstalledError(
            f"A model at {scheme}:// needs {package}, which is missing or too old ({error}). Run "
            f"`pip install --upgrade {package}`, or install Seamline or its client with the extra [{scheme}]."
        ) from error
    return make(f"{scheme}://{rest}")


def _download(origin: Origin, prefix: str, name: str, folder: Path, on_file: OnFile) -> Path:
    target = folder.absolute() / name
    # On Windows, even a clean name may begin with a drive.
    if name == "." or relative_name(name) != name or not target.is_relative_to(folder.absolute()):
        raise InvalidModelError(f"{listed([prefix + name])} is not the name of a file.")
    lock, furthest = threading.Lock(), -1

    def on_bytes(done: int, size: int) -> None:
        nonlocal furthest
        with lock:
            if min(done, size) > furthest:
                furthest = min(done, size)
                on_file(name, furthest, size)

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        origin.download(prefix + name, target, on_bytes)
        size = target.stat().st_size
    except OSError as error:
        kind = DiskFullError if is_disk_full(error) else InputError
        raise kind(f"{listed([name])} could not be downloaded: {shortened(str(error))}") from None
    on_bytes(size, size)
    return target
