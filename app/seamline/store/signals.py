"""Waking whoever waits for a change, in any process, as soon as it is committed."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

import sqlalchemy as sa

from seamline.store import tables
from seamline.store.database import Database

logger = logging.getLogger(__name__)

WORK = "work"
"""There may be something for a worker to start or stop. Other topics are job ids."""

_CHANNEL = "seamline"
_SQLITE_LOOK_SECONDS = 0.02


class Signals:
    """A signal says only 'look again'. Subscribe first and read second, and none is missed."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._subscribers: dict[str, list[Callable[[], object]]] = {}
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._listener: threading.Thread | None = None

    def send(self, connection: sa.Connection, topic: str) -> None:
        """Takes effect when the transaction commits."""
        if self._database.is_sqlite:
            connection.execute(tables.signals.insert(), {"topic": topic})
        else:
            connection.execute(sa.select(sa.func.pg_notify(_CHANNEL, topic)))

    @contextlib.contextmanager
    def subscribe(self, topic: str, wake: Callable[[], object]) -> Iterator[None]:
        """`wake` is called on another thread, and must return at once."""
        with self._lock:
            self._subscribers.setdefault(topic, []).append(wake)
            if self._listener is None:
                self._listener = threading.Thread(target=self._listen, name="signals", daemon=True)
                self._listener.start()
        try:
            yield
        finally:
            with self._lock:
                self._subscribers[topic].remove(wake)
                if not self._subscribers[topic]:
                    del self._subscribers[topic]

    @contextlib.contextmanager
    def watch(self, topic: str) -> Iterator[asyncio.Event]:
        """For coroutines: an event that is set on each signal. Clear it before each read."""
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        with self.subscribe(topic, lambda: loop.call_soon_threadsafe(changed.set)):
            yield changed

    def close(self) -> None:
        self._closed.set()
        if self._listener is not None:
            self._listener.join(timeout=10)

    def _listen(self) -> None:
        follow = self._follow_table if self._database.is_sqlite else self._follow_channel
        while not self._closed.is_set():
            try:
                pooled = self._database.engine.raw_connection()
                try:
                    follow(pooled.driver_connection)
                finally:
                    pooled.invalidate()
            except Exception as error:
                logger.warning("Cannot listen to the database: %s", error)
                self._closed.wait(1)

    def _follow_table(self, connection: Any) -> None:
        [(last,)] = connection.execute("SELECT coalesce(max(id), 0) FROM signals").fetchall()
        self._wake(None)
        while not self._closed.wait(_SQLITE_LOOK_SECONDS):
            if rows := connection.execute("SELECT id, topic FROM signals WHERE id > ?", (last,)).fetchall():
                last = max(number for number, _ in rows)
                self._wake({topic for _, topic in rows})

    def _follow_channel(self, connection: Any) -> None:
        connection.execute(f"LISTEN {_CHANNEL}")
        self._wake(None)
        while not self._closed.is_set():
            for notice in connection.notifies(timeout=0.25):
                self._wake({notice.payload})

    def _wake(self, topics: set[str] | None) -> None:
        """None wakes everyone: signals sent while nobody listened are gone."""
        with self._lock:
            for topic in self._subscribers if topics is None else topics:
                for wake in self._subscribers.get(topic, ()):
                    wake()
