"""When an engine's launches are worth recording as a CUDA graph."""

from __future__ import annotations

import enum

_LONGEST_WAIT = 256
# A capture costs about as much as this many replays save.
_PAYS_AFTER = 8


class Launch(enum.Enum):
    ENQUEUE = enum.auto()
    CAPTURE = enum.auto()
    REPLAY = enum.auto()


class ReplayPolicy:
    """A graph holds shapes and addresses, and dies when they change: so capture only what repeats."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        # TensorRT must run once with new shapes before it can be captured.
        self._wait = 2
        self._calls = 0

    def changed(self) -> None:
        """The next call has other shapes or addresses than the last."""
        if self._wait < self._calls <= self._wait + _PAYS_AFTER:
            self._wait = min(2 * self._wait, _LONGEST_WAIT)
        self._calls = 0

    def disable(self) -> None:
        self._enabled = False

    def next(self) -> Launch:
        self._calls += 1
        if not self._enabled or self._calls <= self._wait:
            return Launch.ENQUEUE
        return Launch.CAPTURE if self._calls == self._wait + 1 else Launch.REPLAY
