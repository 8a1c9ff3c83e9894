"""How many cores there are to work on."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

_CGROUP_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """Of the machine's, those that this process may run on, within the container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, _CGROUP_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores
