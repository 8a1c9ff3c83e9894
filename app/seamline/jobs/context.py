"""What the parts of one worker share."""

from __future__ import annotations

import threading
from dataclasses import dataclass

from seamline.jobs.compilers import Compilers
from seamline.jobs.retry import RetryPolicy
from seamline.jobs.runners import Runners
from seamline.jobs.workspace import Workspace
from seamline.schema.job import Worker
from seamline.store import Store


@dataclass(frozen=True)
class WorkerContext:
    store: Store
    worker: Worker
    workspace: Workspace
    compilers: Compilers
    runners: Runners

    def retrying(self, cancel: threading.Event) -> RetryPolicy:
        return RetryPolicy(cancel, self.store.settings.outage_seconds)
