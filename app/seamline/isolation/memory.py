"""How much memory a child may use, how it allocates, and how much it does use."""

from __future__ import annotations

import contextlib
import ctypes
from pathlib import Path

import psutil

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))

HUGE_PAGES = ("hugetlb=1",)
"""For `Child`: a build or a run touches gigabytes once, and would take a page fault for every 4 KiB."""
KEEP_FREED = ("mmap_max=0", f"trim_threshold={2**40}")
"""For `Child`: use freed memory again rather than fault in more, until `release_freed`."""


def default_limit() -> int:
    """80% of the machine's memory, or of the container's."""
    total = psutil.virtual_memory().total
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(path.read_text()))
    return total * 4 // 5


def release_freed() -> None:
    """Hand back to the system what glibc keeps of freed memory: after a build, most of its peak."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def anonymous_bytes(pid: int) -> int:
    """Resident memory of a process and its descendants, less mapped files, which the kernel can drop.

    A limit on address space would be simpler, but CUDA reserves far more than it uses.
    """
    used, family = 0, [pid]
    while family:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(family.pop())
            memory = process.memory_info()
            used += memory.rss - getattr(memory, "shared", 0)
            family += _children(process)
    return used


def _children(process: psutil.Process) -> list[int]:
    """psutil reads every process of the machine for this, and a child is watched ten times a second."""
    try:
        threads = Path(f"/proc/{process.pid}/task").iterdir()
        return [int(pid) for thread in threads for pid in (thread / "children").read_bytes().split()]
    except OSError:
        return [child.pid for child in process.children()]
