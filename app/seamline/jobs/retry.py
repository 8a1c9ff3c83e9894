"""Waiting out an outage of the database or the blob store."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from seamline.errors import DiskFullError, JobCancelledError, SeamlineError, UnavailableError

P = ParamSpec("P")
T = TypeVar("T")

logger = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0


class Stop:
    def __init__(self) -> None:
        self.cancel = threading.Event()
        """Ends the work."""
        self.abandoned = threading.Event()
        """Nothing is to be published either: the job has ended, or is for another worker to finish."""

    def set(self) -> None:
        self.abandoned.set()
        self.cancel.set()


@dataclass(frozen=True)
class RetryPolicy:
    """Calls a function again while it meets an outage, for `seconds` or until `stop` is set."""

    stop: threading.Event
    seconds: float = math.inf
    outages: tuple[type[SeamlineError], ...] = (UnavailableError,)

    def __call__(self, function: Callable[P, T], *arguments: P.args, **named: P.kwargs) -> T:
        deadline, pause = time.monotonic() + self.seconds, _FIRST_PAUSE
        while True:
            try:
                return function(*arguments, **named)
            except self.outages as error:
                if time.monotonic() > deadline:
                    raise
                if pause == _FIRST_PAUSE:
                    logger.warning("Waiting out an outage: %s", error.__cause__ or error)
            if self.stop.wait(pause):
                raise JobCancelledError("The work was stopped.")
            pause = min(pause * 2, _LONGEST_PAUSE)


def retry_forever(stop: threading.Event) -> RetryPolicy:
    """For recording how something ended, where no error could be recorded in its place."""
    return RetryPolicy(stop, outages=(UnavailableError, DiskFullError))
