"""All that a worker does, as DBOS workflows. DBOS queues them, and gives a dead worker's to another.

A workflow's name, arguments and steps are stored. To change them, add a workflow with a new name.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from dbos import DBOS, SetEnqueueOptions, SetWorkflowID
from dbos import error as dbos_error

from seamline.errors import ConflictError, DiskFullError, JobCancelledError, UnavailableError
from seamline.jobs.attempt import Attempt
from seamline.jobs.context import WorkerContext
from seamline.jobs.job_process import KeptProcesses
from seamline.jobs.retry import Stop, retry_forever
from seamline.jobs.steps import Order, run_step
from seamline.jobs.webhooks import deliver
from seamline.store.database import outages
from seamline.store.dispatch import jobs_queue, steps_queue
from seamline.store.migrate import OUTDATED
from seamline.store.results import Result
from seamline.store.sweep import sweep
from seamline.store.workflows import APPLICATION, VERSION

T = TypeVar("T")

logger = logging.getLogger(__name__)

_MAINTENANCE = "chores"  # The name is stored with queued workflows.


class _Left(BaseException):
    """Passes DBOS by, so that the workflow is left unfinished for another worker, as after a crash."""


class Workflows:
    """DBOS has one instance per process, so a process has one worker."""

    def __init__(self, context: WorkerContext) -> None:
        self._context, self._store, self._id = context, context.store, context.worker.id
        self._queues = (jobs_queue(context.worker), steps_queue(context.worker))
        self._running: dict[Stop, str] = {}
        self._in_slots: set[Stop] = set()
        self._takes_work = self._is_halted = False
        self._kept = KeptProcesses()
        self._after_loss = threading.Lock()
        self._webhooks_started: set[str] = set()
        self._idle: set[str] = set()
        self._sweep_started = -1
        # With a handler of its own, DBOS leaves its records to the service's logging.
        logging.getLogger("dbos").addHandler(logging.NullHandler())
        DBOS(
            config={
                "name": APPLICATION,
                "application_version": VERSION,
                "executor_id": self._id,
                "system_database_url": self._store.database.full_url,
                "db_engine_kwargs": self._store.database.worker_engine_options,
                "run_migrations": False,
                "sys_db_pool_size": 6,
                "sys_db_idle_transaction_timeout_sec": self._store.settings.worker_timeout_seconds / 3,
                "use_listen_notify": False,
                "log_level": "WARNING",
            }
        )
        self._define()
        DBOS.listen_queues([_MAINTENANCE, *self._queues])

    def _define(self) -> None:
        @DBOS.workflow(name="job", max_recovery_attempts=None)
        def job() -> None:
            self._step(self._attempt, Attempt.job)

        @DBOS.workflow(name="candidate", max_recovery_attempts=None)
        def candidate(number: int, count: int) -> None:
            self._step(self._attempt, lambda attempt: attempt.candidate(number, count))

        @DBOS.workflow(name="step", max_recovery_attempts=None)
        def step(order: str) -> str | None:
            return self._step(self._run_step, order)

        @DBOS.workflow(name="webhook")
        def webhook(id: str, attempt: int) -> None:
            def send(stop: Stop) -> float | None:
                return retry_forever(stop.abandoned)(deliver, self._store, id, attempt)

            if (pause := self._step(send, name="deliver")) is not None:
                with SetEnqueueOptions(delay_seconds=pause):
                    self._enqueue_webhook(id, attempt + 1)

        @DBOS.workflow(name="sweep")
        def sweep_all() -> None:
            self._step(lambda _: sweep(self._store), name="sweep")

        self._webhook, self._sweep = webhook, sweep_all

    def start(self) -> None:
        slots, register = self._context.worker.slots, self._store.workflows.client.register_queue
        with outages():
            register(_MAINTENANCE, worker_concurrency=16)
            # A limit for each partition is what has DBOS take turns among them, and a partition is a project.
            limits = {"worker_concurrency": slots, "partition_worker_concurrency": slots}
            register(self._queues[0], polling_interval_sec=0.1, **limits)  # type: ignore[arg-type]
            register(self._queues[1], polling_interval_sec=0.25, worker_concurrency=1)
            self._store.dispatch.route(self._context.worker)
            try:
                DBOS.launch()
            except dbos_error.DBOSInitializationError as error:
                if self._store.settings.auto_migrate:
                    raise
                raise ConflictError(OUTDATED) from error
        self._takes_work = True

    def stop(self, seconds: float) -> None:
        """Take no more work, give what is running `seconds`, and hand the rest back."""
        self._takes_work = False
        DBOS.destroy(
            destroy_registry=True, workflow_completion_timeout_sec=math.ceil(seconds) if self._running else 0
        )
        self._is_halted = True
        for stop in list(self._running):
            stop.set()
        with contextlib.suppress(UnavailableError):
            for id in self._store.dispatch.held(self._id):
                self._store.dispatch.hand_back(id, self._id, "Its worker is stopping.")
        deadline = time.monotonic() + 10
        while self._running and time.monotonic() < deadline:
            time.sleep(0.05)
        self._kept.close_ended(lambda _: False)

    def watch(self) -> None:
        """Stop what was cancelled or given to another worker, and fill free slots."""
        # Read first: DBOS has given this worker whatever had begun by then.
        running = {stop: id for stop, id in dict(self._running).items() if id.startswith("job_")}
        dispatch = self._store.dispatch
        held = dispatch.held(self._id) if running else set()
        for stop in (stop for stop, id in running.items() if id not in held):
            stop.set()
        self._kept.close_ended(dispatch.is_open)
        self._context.workspace.remove_step_folders(
            lambda job: any(id.startswith(job) for id in running.values()) or dispatch.is_open(job)
        )
        if self._takes_work and len(self._in_slots) < self._context.worker.slots:
            dispatch.route(self._context.worker)
        for queue in self._queues if self._takes_work else ():
            DBOS.wake_queue(queue)

    def start_maintenance(self) -> None:
        """Start what is due. Every worker does, and the ids make one workflow of each."""
        untried = set(self._store.deliveries.untried())
        for id in untried - self._webhooks_started:
            self._enqueue_webhook(id, 1)
            DBOS.wake_queue(_MAINTENANCE)
        self._webhooks_started = untried
        seconds = self._store.settings.sweep_seconds
        if (period := int(time.time() // seconds * seconds)) != self._sweep_started:
            with SetWorkflowID(f"sweep {period}"):
                DBOS.enqueue_workflow(_MAINTENANCE, self._sweep)
            self._sweep_started = period

    def recover(self, dead: set[str]) -> None:
        DBOS.recover_workflows(sorted(dead - {self._id}))
        # DBOS leaves a workflow pending if it cannot record its end, as on a full disk.
        pending = DBOS.list_workflows(status="PENDING", executor_id=self._id, load_input=False)
        idle = {one.workflow_id for one in pending} - set(dict(self._running).values())
        for id in idle & self._idle:
            self._store.dispatch.hand_back(id, self._id)
        self._idle = idle - self._idle

    def _enqueue_webhook(self, id: str, attempt: int) -> None:
        with SetWorkflowID(f"webhook {id} {attempt}"):
            DBOS.enqueue_workflow(_MAINTENANCE, self._webhook, id, attempt)

    def _attempt(self, stop: Stop, work: Callable[[Attempt], Result | None]) -> None:
        id, dispatch, retrying = str(DBOS.workflow_id), self._store.dispatch, retry_forever(stop.abandoned)
        self._in_slots.add(stop)
        try:
            losses = _losses()
            # Jobs that lost a worker together go on apart, so that only the one at fault fails.
            with self._after_loss if losses else contextlib.nullcontext():
                if claim := retrying(dispatch.start, id, self._id, losses):
                    Attempt(self._context, self._kept, claim, stop).run(work)
                else:
                    retrying(dispatch.hand_back, id, self._id)
        finally:
            self._in_slots.remove(stop)
        # Before the slot is free, so that DBOS chooses among all that waits.
        with contextlib.suppress(UnavailableError, DiskFullError):
            dispatch.route(self._context.worker)

    def _run_step(self, stop: Stop, order: str) -> str | None:
        if DBOS.workflow_id not in retry_forever(stop.abandoned)(self._store.dispatch.held, self._id):
            return None
        return run_step(
            self._context, Order.model_validate_json(order), _losses(), stop.cancel
        ).model_dump_json()

    def _step(self, function: Callable[..., T], *arguments: Any, name: str = "run") -> T | None:
        """`function` is given a `Stop` first."""

        def run() -> T | None:
            stop, result = Stop(), None
            self._running[stop] = str(DBOS.workflow_id)
            try:
                with contextlib.suppress(JobCancelledError):
                    result = None if self._is_halted else function(stop, *arguments)
                status = None if self._is_halted else DBOS.get_workflow_status(str(DBOS.workflow_id))
            except Exception:
                if not self._is_halted:
                    logger.exception("The workflow %s failed.", DBOS.workflow_id)
                    raise
            finally:
                del self._running[stop]
            if (
                self._is_halted
                or status is None
                or (status.status, status.executor_id) != ("PENDING", self._id)
            ):
                raise _Left
            return result

        return DBOS.run_step({"name": name}, run)


def _losses() -> int:
    """How many workers were lost while they ran this workflow."""
    status = DBOS.get_workflow_status(str(DBOS.workflow_id))
    return ((status and status.recovery_attempts) or 1) - 1
