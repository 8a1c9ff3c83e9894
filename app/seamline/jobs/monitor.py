"""Noticing dead workers, which DBOS does not, and reviewing the jobs that wait."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable
from typing import Self

from seamline.jobs.routine import Routine
from seamline.store import Store

BEATS_PER_TIMEOUT = 5
_LOOKS_PER_BEAT = 3


class WorkerMonitor:
    """Each worker has one. An API process without a worker runs its own, for the time when none is alive."""

    def __init__(self, store: Store, recover: Callable[[set[str]], None] | None = None) -> None:
        """`recover` hears the dead workers each beat. Only a worker can have DBOS recover their steps."""
        self._store = store
        self._recover = recover
        self._timeout = store.settings.worker_timeout_seconds
        self._connected_since = self._last_contact = -math.inf
        self._turns = itertools.count()
        self._routine = Routine(
            "worker monitor", self._turn, self._timeout / BEATS_PER_TIMEOUT / _LOOKS_PER_BEAT
        )

    def __enter__(self) -> Self:
        self._routine.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._routine.__exit__()

    def _turn(self) -> None:
        trust_silence = self._in_touch()
        dead = self._store.review.note_lost_workers(trust_silence=trust_silence)
        # A takeover waits for the lines above, so they run more often than the rest.
        if next(self._turns) % _LOOKS_PER_BEAT:
            return
        if self._recover is not None:
            self._recover(dead)
        self._store.review.match_workflows()
        if trust_silence:
            self._store.review.review_waiting()

    def _in_touch(self) -> bool:
        """After an outage everyone looks dead. Others get a whole timeout to show that they are not."""
        asked = time.monotonic()
        try:
            # As a heartbeat does: on SQLite, reads go on while a stalled writer blocks all others.
            with self._store.database.write(durable=False):
                pass
        except BaseException:
            self._last_contact = -math.inf
            raise
        now = time.monotonic()
        if now - self._last_contact > self._timeout / 2:
            self._connected_since = now
        self._last_contact = asked
        return now - self._connected_since >= self._timeout
