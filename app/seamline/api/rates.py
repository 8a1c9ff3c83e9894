"""The limit on each project's request rate, counted in this process."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from seamline.errors import RateLimitError


class RateLimiter:
    """A token bucket per project that holds one minute's requests. Use it from the event loop only."""

    def __init__(self, per_minute: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._per_minute = per_minute
        self._clock = clock
        self._buckets: dict[str, tuple[float, float]] = {}

    def admit(self, project: str) -> None:
        now = self._clock()
        per_second = self._per_minute / 60
        tokens, then = self._buckets.get(project, (self._per_minute, now))
        tokens = min(self._per_minute, tokens + (now - then) * per_second)
        if tokens < 1:
            wait = math.ceil((1 - tokens) / per_second)
            raise RateLimitError(
                f"Project '{project}' is over its limit of {self._per_minute} requests a minute "
                f"(SEAMLINE_MAX_REQUESTS_PER_MINUTE). Try again in {wait} s.",
                retry_after=wait,
            )
        self._buckets[project] = (tokens - 1, now)
