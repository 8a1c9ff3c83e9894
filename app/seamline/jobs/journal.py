"""A job's log, written beside the work so that the pipeline never waits for the database."""

from __future__ import annotations

import collections
import contextlib
from typing import Self

from seamline.errors import DiskFullError, UnavailableError
from seamline.jobs.routine import Routine
from seamline.schema.progress import Progress
from seamline.store import Store
from seamline.store.dispatch import Claim

_MAX_UNWRITTEN = 1000


class Journal:
    def __init__(self, store: Store, claim: Claim) -> None:
        self._store = store
        self._claim = claim
        self._lines: collections.deque[Progress | str] = collections.deque()
        self._writer = Routine("job's log", self._write, seconds=1)

    def __enter__(self) -> Self:
        self._writer.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._writer.__exit__()
        with contextlib.suppress(UnavailableError, DiskFullError):
            self._write()

    def add(self, line: Progress | str) -> None:
        if len(self._lines) < _MAX_UNWRITTEN:
            self._lines.append(line)
            self._writer.wake()

    def _write(self) -> None:
        if lines := tuple(self._lines.copy()):
            self._store.dispatch.log(self._claim, lines)
            for _ in lines:
                self._lines.popleft()
