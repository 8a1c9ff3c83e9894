"""Cache keys, and which Seamline this is: two commits may carry one version number."""

from __future__ import annotations

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

SOURCE = "seamline-source"
"""The digest's name among versions."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


@functools.cache
def source_digest() -> str:
    """Of every file of the package, so that no change needs a number to be raised."""
    package, hasher = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted(package.rglob("*")):
        name = path.relative_to(package)
        if path.is_file() and "__pycache__" not in name.parts:
            hasher.update(name.as_posix().encode() + hashlib.sha256(path.read_bytes()).digest())
    return hasher.hexdigest()[:16]
