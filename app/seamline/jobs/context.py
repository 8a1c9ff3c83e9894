"""What the parts of one worker share."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

from seamline.jobs.compilers import Compilers
from seamline.jobs.workspace import Workspace
from seamline.schema.job import Worker
from seamline.store import Store


@dataclass(frozen=True)
class WorkerContext:
    store: Store
    worker: Worker
    workspace: Workspace
    compilers: Compilers
    halted: threading.Event = field(default_factory=threading.Event)
    """Set when the time for draining is over."""
