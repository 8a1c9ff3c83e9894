"""Job processes that are warm before their job comes."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator

from seamline.isolation.cores import usable_cores
from seamline.pipeline.entry.process import Runner
from seamline.schema.config import PipelineConfig


class Runners:
    """One spare per slot. Each serves a single job, so nothing passes from one job to the next."""

    def __init__(self, config: PipelineConfig, slots: int) -> None:
        self._config = config
        self._spares = collections.deque(Runner(config) for _ in range(slots))
        self._has_spare_cores = usable_cores() > 2 * slots
        self._closed = False

    @contextlib.contextmanager
    def lend(self) -> Iterator[Runner]:
        try:
            runner = self._spares.popleft()
        except IndexError:
            runner = Runner(self._config)
        with runner, contextlib.ExitStack() as afterwards:
            if self._has_spare_cores:
                self._replace()
            else:
                # A start-up would take a core from the job.
                afterwards.callback(self._replace)
            yield runner

    def _replace(self) -> None:
        if not self._closed:
            self._spares.append(Runner(self._config))

    def stop_replacing(self) -> None:
        self._closed = True

    def close(self) -> None:
        self.stop_replacing()
        while self._spares:
            self._spares.pop().close()
