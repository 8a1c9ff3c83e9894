"""A worker: it takes the work that it can serve until it is stopped."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Iterator

from seamline.errors import UnavailableError
from seamline.jobs.compilers import Compilers
from seamline.jobs.context import WorkerContext
from seamline.jobs.describe import describe_worker
from seamline.jobs.monitor import BEATS_PER_TIMEOUT, WorkerMonitor
from seamline.jobs.routine import Routine
from seamline.jobs.runners import Runners
from seamline.jobs.workflows import Workflows
from seamline.jobs.workspace import Workspace
from seamline.report.html import load_templates
from seamline.store import Store
from seamline.store.signals import WORK

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def working(store: Store) -> Iterator[None]:
    """One per process. On leaving, it gives its jobs `drain_seconds`, and hands back the rest."""
    settings, config = store.settings, store.settings.pipeline_config()
    interval = settings.worker_timeout_seconds / BEATS_PER_TIMEOUT
    draining = threading.Event()

    def beat() -> None:
        store.workers.beat(
            worker.model_copy(update={"draining": draining.is_set()}), settings.worker_timeout_seconds
        )
        workspace.remove_dead_workers()

    def sign_off() -> None:
        with contextlib.suppress(UnavailableError):
            store.workers.expire(worker.id)

    def drain() -> None:
        draining.set()
        heart.wake()
        runners.stop_replacing()
        workflows.stop(settings.drain_seconds)

    # Each part is undone in the reverse order, also when a later one fails to start.
    with contextlib.ExitStack() as stack:
        runners = stack.enter_context(contextlib.closing(Runners(config, settings.worker_slots)))
        load_templates()
        worker = describe_worker(settings)
        workspace = stack.enter_context(contextlib.closing(Workspace(store, worker.id)))
        compilers = stack.enter_context(contextlib.closing(Compilers(config, worker)))
        workflows = Workflows(WorkerContext(store, worker, workspace, compilers, runners))
        stack.callback(sign_off)
        beat()
        heart = stack.enter_context(Routine("heartbeat", beat, interval))
        watch = stack.enter_context(Routine("watch over jobs", workflows.watch, min(interval, 1)))
        stack.enter_context(store.signals.subscribe(WORK, watch.wake))
        stack.callback(drain)
        workflows.start()
        stack.enter_context(WorkerMonitor(store, workflows.recover))
        maintenance = stack.enter_context(Routine("maintenance", workflows.start_maintenance, interval))
        stack.enter_context(store.signals.subscribe(WORK, maintenance.wake))
        backends = ", ".join(backend.name for backend in worker.backends)
        gpu = worker.device.name if worker.device else "no GPU"
        logger.info("%s is ready, with %s and %s.", worker.id, backends or "no backend", gpu)
        yield
