"""Taking back the jobs of dead workers, and reviewing those that wait."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Self

from seamline.jobs.routine import Routine
from seamline.store import Store

BEATS_PER_TIMEOUT = 5


class WorkerMonitor:
    """Each worker has one. An API process without a worker runs its own, for the time when none is alive."""

    def __init__(self, store: Store, also: Callable[[bool], None] | None = None) -> None:
        """`also` joins each turn, and is told whether a worker's silence may be taken for its death."""
        self._store = store
        self._also = also
        self._timeout = store.settings.worker_timeout_seconds
        self._connected_since = self._last_contact = -math.inf
        self._routine = Routine("worker monitor", self._turn, self._timeout / BEATS_PER_TIMEOUT)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        self._routine.start()

    def stop(self) -> None:
        self._routine.stop()

    def _turn(self) -> None:
        trust_silence = self._in_touch()
        self._store.queue.take_back_from_dead(trust_silence=trust_silence)
        if trust_silence:
            self._store.queue.review_waiting()
        if self._also is not None:
            self._also(trust_silence)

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
