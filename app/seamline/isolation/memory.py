"""How much memory a child may use, and how much it does."""

from __future__ import annotations

import contextlib
from pathlib import Path

import psutil

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def default_limit() -> int:
    """80% of the machine's memory, or of the container's."""
    total = psutil.virtual_memory().total
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(path.read_text()))
    return total * 4 // 5


def anonymous_bytes(pid: int) -> int:
    """Resident memory of a process and its descendants, less mapped files, which the kernel can drop.

    A limit on address space would be simpler, but CUDA reserves far more than it uses.
    """
    used = 0
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                used += memory.rss - getattr(memory, "shared", 0)
    return used
