"""What a service that holds models must offer."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

OnBytes = Callable[[int, int], None]
"""Gets the bytes so far and the size, perhaps in another thread."""


class Origin(Protocol):
    """Made from the address of a model."""

    path: str
    """The model's, in its repository or bucket."""

    def download(self, path: str, target: Path, on_bytes: OnBytes) -> None:
        """Raises `MissingFileError`, a `SeamlineError`, or the `OSError` of a disk."""


class MissingFileError(Exception):
    """The repository or bucket can be read, and lacks the file."""

    def __init__(self, address: str, hint: str = "") -> None:
        super().__init__(f"There is no file {address}. {hint}".strip())
