"""Pausing the garbage collector while many lasting objects are made."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A graph is millions of live objects. Scanning them as they are made doubles the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def starting_up() -> Iterator[None]:
    """What a process imports lives as long as it does. Scanning that takes a fifth of its start.

    Only for Seamline's own processes: no object that exists at the end is ever scanned again.
    """
    with collector_paused():
        yield
        gc.freeze()
