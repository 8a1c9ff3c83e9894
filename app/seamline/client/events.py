"""Reads a job's server-sent events, and resumes after the last one when the stream breaks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import httpx

from seamline.client.connection import Connection, PassingFaultError, Retries
from seamline.schema.job import ENDED, Event


def follow(connection: Connection, job_path: str, after: int) -> Iterator[Event]:
    retries = Retries(connection)
    while True:
        headers, is_alive = {"Last-Event-ID": str(after)}, False
        with retries, connection.stream("GET", f"{job_path}/events", headers=headers) as response:
            if response.status_code == httpx.codes.NO_CONTENT:
                return
            for line in _lines(response.iter_bytes()):
                # An event, or the comment that a quiet stream sends.
                if line.startswith((b"data:", b":")):
                    is_alive = True
                    retries.reset()
                if line.startswith(b"data:"):
                    event = connection.parse(Event, line.removeprefix(b"data:"))
                    after = event.id
                    yield event
                    if event.state in ENDED:
                        return
            if not is_alive:
                raise PassingFaultError("the stream of events ended early")


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Whole lines only. httpx's own would also split at a U+2028 inside a message."""
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines
