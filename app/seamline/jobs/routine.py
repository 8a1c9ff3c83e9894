"""A thread that does one thing again and again."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import Self

from seamline.errors import UnavailableError

logger = logging.getLogger(__name__)


class Routine:
    """Runs `turn` at once, then every `seconds` and when woken. A failed turn is logged, and not the last."""

    def __init__(self, name: str, turn: Callable[[], object], seconds: float) -> None:
        self._turn = turn
        self._seconds = seconds
        self._woken = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def wake(self) -> None:
        self._woken.set()

    def __exit__(self, *_: object) -> None:
        self._stopped = True
        self.wake()
        if self._thread.is_alive():
            # A turn may be stuck on a database that does not answer.
            self._thread.join(timeout=10)

    def _run(self) -> None:
        troubled = False
        while not self._stopped:
            try:
                self._turn()
                troubled = False
            except UnavailableError as error:
                if not troubled:
                    logger.warning("The %s meets an outage: %s", self._thread.name, error.__cause__ or error)
                troubled = True
            except Exception:
                logger.exception("The %s failed, and will try again.", self._thread.name)
            self._woken.wait(self._seconds)
            self._woken.clear()
