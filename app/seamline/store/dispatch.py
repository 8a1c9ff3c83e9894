"""What lies between DBOS's queues and a job's row: routing, and telling the job where its workflows are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from seamline.pipeline.source import digest
from seamline.schema.device import Device
from seamline.schema.job import Job, Worker
from seamline.schema.progress import Progress
from seamline.store.database import Database, Now
from seamline.store.history import ACTIVE, History, read_job
from seamline.store.metrics import Counter, Metrics
from seamline.store.needs import Needs
from seamline.store.signals import WORK, Signals
from seamline.store.tables import jobs
from seamline.store.workers import live_workers
from seamline.store.workflows import ENQUEUED, OF_JOB, PENDING, TAKES_SLOT, UNROUTED, Workflows, workflows

QUEUED_AGAIN: dict[str, Any] = {"state": "queued", "worker_id": None, "stage": None, "progress": 0}

_other = jobs.alias("other")
# Such a job waits for that one, and then reuses its result.
_LIKE_A_RUNNING_JOB = sa.exists().where(
    _other.c.state == "running", _other.c.likeness == jobs.c.likeness, jobs.c.state == "queued"
)


def jobs_queue(worker: Worker) -> str:
    """Shared by workers that are alike. DBOS counts slots for each queue, so a worker polls only one."""
    return f"jobs {worker.slots} {_kind(worker)}"


def steps_queue(worker: Worker) -> str:
    return f"steps {_kind(worker)}"


def _kind(worker: Worker) -> str:
    return digest(worker.model_dump(mode="json", include={"versions", "backends", "device"}))[:16]


def owned(workflow_id: str, worker_id: str) -> sa.ColumnElement[bool]:
    """Selects the workflow's job while DBOS has it on that worker. So one taken for dead changes nothing."""
    c = workflows.c
    mine = sa.select(c.workflow_uuid).where(
        PENDING, c.workflow_uuid == workflow_id, c.executor_id == worker_id
    )
    return (jobs.c.id == workflow_id.partition(" ")[0]) & ACTIVE & mine.exists()


def lock_job(connection: sa.Connection, which: sa.ColumnElement[bool]) -> bool:
    """Whether `which` selects a job, which then stays so until the commit."""
    query = sa.select(jobs.c.id).where(which)
    connection.execute(query.with_for_update(of=jobs))
    # After waiting for a lock, PostgreSQL reads the locked row again, but not that of the workflow.
    return connection.scalar(query) is not None


@dataclass(frozen=True)
class Claim:
    """A job, as the worker that runs it or one of its candidates found it."""

    workflow_id: str
    worker_id: str
    project: str
    job: Job
    request_key: str | None
    needs: Needs
    gpus: dict[str, Worker]

    @property
    def devices(self) -> dict[str, Device]:
        """By target, those that are to execute its engines."""
        return {target: w.device for target, w in self.gpus.items() if w.device and self.needs.executes(w)}

    @property
    def holds(self) -> sa.ColumnElement[bool]:
        return owned(self.workflow_id, self.worker_id)


@dataclass(frozen=True)
class Dispatch:
    _database: Database
    _signals: Signals
    _history: History
    _metrics: Metrics
    _workflows: Workflows

    def route(self, worker: Worker) -> None:
        """For a worker with a free slot: move all that it can serve to its queue, where DBOS chooses."""
        queue = jobs_queue(worker)
        elsewhere = sa.and_(ENQUEUED, TAKES_SLOT, workflows.c.queue_name != queue)
        ready = sa.and_(OF_JOB, ACTIVE, ~_LIKE_A_RUNNING_JOB)
        with self._database.read() as connection:
            wanted = connection.scalars(sa.select(jobs.c.needs).where(elsewhere, ready).distinct()).all()
            workers = live_workers(connection) if wanted else ()

        def is_first_free(takers: Sequence[Worker]) -> bool:
            # Workers of another release may take their jobs in another way.
            alike = (each for each in takers if each.versions == worker.versions)
            free = (each for each in alike if each.id == worker.id or each.running < each.slots)
            return next(map(jobs_queue, free), None) == queue

        if served := [n for n in wanted if is_first_free(Needs.model_validate_json(n).takers(workers))]:
            chosen = sa.select(workflows.c.workflow_uuid).where(
                elsewhere, sa.exists().where(ready, jobs.c.needs.in_(served))
            )
            locked = chosen.correlate(None).with_for_update(skip_locked=True)
            with self._database.write(durable=False) as connection:
                move = workflows.update().where(workflows.c.workflow_uuid.in_(locked))
                connection.execute(move.values(queue_name=queue))

    def start(self, workflow_id: str, worker_id: str, losses: int = 0) -> Claim | None:
        """For a workflow that DBOS has given to this worker. None: its job has ended, or must wait."""
        which = owned(workflow_id, worker_id) & ~_LIKE_A_RUNNING_JOB
        with self._database.write(durable=False) as connection:
            # One start at a time, so that each sees which like jobs are running.
            self._database.lock(connection, "claim")
            if (row := connection.execute(sa.select(jobs).where(which)).first()) is None:
                return None
            needs, workers = Needs.model_validate_json(row.needs), live_workers(connection)
            if (worker := next((w for w in needs.takers(workers) if w.id == worker_id), None)) is None:
                return None
            part = workflow_id.partition(" ")[2]
            started = self._history.record(
                connection,
                which,
                "log" if row.state == "running" and part else "state",
                f"Started {part} on {worker_id}." if part else f"Started on {worker_id}.",
                state="running",
                worker_id=worker_id,
                attempts=jobs.c.attempts + (0 if part else 1),
                started_at=sa.func.coalesce(jobs.c.started_at, Now()),
                waiting_for=None,
                waiting_since=None,
            )
            if started is None:
                return None
            # What still waits may now be for a worker of another kind.
            self._signals.send(connection, WORK)
            if row.started_at is None:
                waited = started.started_at - row.created_at
                self._metrics.add(connection, Counter("wait_seconds", needs.label, 1, waited))
            elif losses:
                self._metrics.add(connection, Counter("takeovers", ""))
        gpus = needs.gpus(worker, workers) if row.kind == "compile" else {}
        return Claim(workflow_id, worker_id, row.project, read_job(started), row.likeness, needs, gpus)

    def held(self, worker_id: str) -> set[str]:
        """The workflows that DBOS has on this worker, of jobs that have not ended."""
        c = workflows.c
        query = sa.select(c.workflow_uuid).where(PENDING, c.executor_id == worker_id, OF_JOB, ACTIVE)
        return set(self._database.scalars(query))

    def log(self, claim: Claim, lines: Sequence[Progress | str]) -> None:
        with self._database.write(durable=False) as connection:
            for line in lines:
                if isinstance(line, str):
                    self._history.record(connection, claim.holds, "log", line)
                else:
                    # Candidates report side by side.
                    further = sa.case((jobs.c.progress > line.fraction, jobs.c.progress), else_=line.fraction)
                    reached = {"stage": line.stage, "progress": further}
                    self._history.record(connection, claim.holds, "progress", line.message, **reached)

    def add_candidates(self, claim: Claim, precisions: Sequence[str]) -> None:
        models = {target: worker.device.name for target, worker in claim.gpus.items() if worker.device}
        needs = claim.needs.model_copy(update={"gpu_models": models}).model_dump_json()
        with self._database.write(durable=False) as connection:
            if self._history.record(
                connection, claim.holds, "log", f"Queued {len(precisions)} candidates.", needs=needs
            ):
                self._workflows.enqueue_candidates(connection, claim.project, claim.job.id, precisions)
                self._signals.send(connection, WORK)

    def add_step(self, id: str, queue: str, order: str) -> None:
        with self._database.write(durable=False) as connection:
            self._workflows.enqueue(connection, "step", id, order, queue=queue)
            self._signals.send(connection, WORK)

    def is_open(self, job_id: str) -> bool:
        return self._database.first(sa.select(jobs.c.id).where(jobs.c.id == job_id, ACTIVE)) is not None

    def hand_back(self, workflow_id: str, worker_id: str, cause: str = "", *, lost: bool = False) -> None:
        """Queue it again. DBOS's attempt counts only if `lost`. `cause` is for the job's log."""
        c, which = workflows.c, owned(workflow_id, worker_id)
        update = workflows.update().where(PENDING, c.workflow_uuid == workflow_id, c.executor_id == worker_id)
        update = update.values(
            status="ENQUEUED",
            owner_xid=None,
            recovery_attempts=c.recovery_attempts - (0 if lost else 1),
            queue_name=sa.case((TAKES_SLOT, UNROUTED), else_=c.queue_name),
        )
        part = workflow_id.partition(" ")[2]
        with self._database.write(durable=False) as connection:
            lock_job(connection, which)
            if cause and part.startswith("candidate"):
                self._history.record(
                    connection, which, "log", f"{cause} Queued {part} again.", worker_id=None
                )
            elif cause and not part:
                self._history.record(connection, which, "state", f"{cause} Queued again.", **QUEUED_AGAIN)
            connection.execute(update)
            self._signals.send(connection, WORK)
