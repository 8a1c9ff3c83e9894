"""Which Seamline this is. Two commits may carry one version number, and must not share results."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

SOURCE = "seamline-source"
"""The digest's name among versions."""


@functools.cache
def source_digest() -> str:
    """Of every file of the package, so that no change needs a number to be raised."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*")):
        name = path.relative_to(package)
        if path.is_file() and "__pycache__" not in name.parts:
            digest.update(name.as_posix().encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]
