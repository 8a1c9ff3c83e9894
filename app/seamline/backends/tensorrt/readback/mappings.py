"""Where in a file a weight lies. TensorRT's parser maps external data, so most weights need no copy."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

from numpy.typing import NDArray


class Mappings:
    """This process's read-only mappings of the files in one folder."""

    def __init__(self, folder: Path) -> None:
        self._found: list[tuple[int, int, int, str]] = []
        folder = folder.resolve()
        with contextlib.suppress(OSError):
            for line in Path("/proc/self/maps").read_bytes().splitlines():
                span, access, offset, _, _, *name = os.fsdecode(line).split(maxsplit=5)
                file = Path(*name)
                if "w" not in access and file.parent == folder and file.is_file():
                    start, end = (int(address, 16) for address in span.split("-"))
                    self._found.append((start, end, int(offset, 16), file.name))

    def place_of(self, array: NDArray[Any]) -> tuple[str, int] | None:
        """The name of the file whose bytes the array is, and their offset."""
        address = array.ctypes.data
        for start, end, offset, name in self._found if array.flags.c_contiguous else ():
            if start <= address and address + array.nbytes <= end:
                return name, offset + address - start
        return None
