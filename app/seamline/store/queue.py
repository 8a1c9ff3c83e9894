"""Handing jobs to workers, and taking them back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from seamline.errors import NoWorkerError, WorkerLostError
from seamline.schema.job import Job
from seamline.schema.progress import Progress
from seamline.schema.report import Failure
from seamline.store.database import Database, Now
from seamline.store.history import History, read_job
from seamline.store.metrics import Counter, Metrics
from seamline.store.needs import Needs
from seamline.store.settings import ServiceSettings
from seamline.store.signals import WORK, Signals
from seamline.store.submissions import waiting_message
from seamline.store.tables import jobs, projects
from seamline.store.workers import Workers, live_workers

_QUEUED = jobs.c.state == "queued"
_RUNNING = jobs.c.state == "running"


@dataclass(frozen=True)
class Lease:
    """The right to work on a job. Each write tests it, so a worker taken for dead changes nothing."""

    job_id: str
    attempt: int

    @property
    def holds(self) -> sa.ColumnElement[bool]:
        return (jobs.c.id == self.job_id) & (jobs.c.attempts == self.attempt) & _RUNNING


@dataclass(frozen=True)
class Claim:
    lease: Lease
    project: str
    job: Job
    request_key: str | None


@dataclass(frozen=True)
class Queue:
    _settings: ServiceSettings
    _database: Database
    _signals: Signals
    _history: History
    _metrics: Metrics
    _workers: Workers

    def claim(self, worker_id: str) -> Claim | None:
        """Start the next job that this worker can serve."""
        with self._database.read() as connection:
            wanted = _queued_needs(connection)
            workers = live_workers(connection) if wanted else ()
            served = [
                text for text, needs in wanted.items() if worker_id in {w.id for w in needs.takers(workers)}
            ]
        if not served:
            return None
        with self._database.write() as connection:
            # One claim at a time, so that each sees which projects and which like jobs are running.
            self._database.lock(connection, "claim")
            while id := connection.scalar(_next_job(worker_id, served)):
                if claim := self._start(connection, id, worker_id):
                    return claim
        return None

    def held(self, worker_id: str) -> set[Lease]:
        query = sa.select(jobs.c.id, jobs.c.attempts).where(_RUNNING, jobs.c.worker_id == worker_id)
        with self._database.read() as connection:
            return {Lease(*row) for row in connection.execute(query)}

    def log(self, lease: Lease, lines: Sequence[Progress | str]) -> None:
        with self._database.write(durable=False) as connection:
            for line in lines:
                if isinstance(line, str):
                    self._history.record(connection, lease.holds, "log", line)
                else:
                    reached = {"stage": line.stage, "progress": line.fraction}
                    self._history.record(connection, lease.holds, "progress", line.message, **reached)

    def hand_back(self, lease: Lease) -> None:
        """For a worker that is stopping. It does not count against the job."""
        with self._database.write() as connection:
            self._requeue(connection, lease, "Its worker is stopping. Queued again.")

    def take_back(self, lease: Lease) -> None:
        """For a job that was running when its worker was lost."""
        limit = self._settings.max_attempts
        detail = (
            f"Workers were lost {limit} times while they ran this job, so it is not tried again. "
            "It may need more memory than they have: look at their logs, and at SEAMLINE_MEMORY_BYTES."
        )
        error = Failure(code=WorkerLostError.code, detail=detail)
        with self._database.write() as connection:
            if self._history.end(
                connection, lease.holds & (jobs.c.losses + 1 >= limit), "failed", detail, error=error
            ):
                return
            if self._requeue(
                connection, lease, "Its worker was lost. Queued again.", losses=jobs.c.losses + 1
            ):
                self._metrics.add(connection, Counter("takeovers", ""))

    def take_back_from_dead(self, *, trust_silence: bool) -> None:
        query = sa.select(jobs.c.id, jobs.c.attempts, jobs.c.worker_id).where(_RUNNING)
        with self._database.read() as connection:
            running = connection.execute(query).all()
        if running:
            dead = self._workers.dead({row.worker_id for row in running}, trust_silence=trust_silence)
            for row in running:
                if row.worker_id in dead:
                    self.take_back(Lease(row.id, row.attempts))

    def review_waiting(self) -> None:
        """Have each job that no live worker can serve say so, and fail it when its time is up."""
        c, seconds = jobs.c, self._settings.no_worker_seconds
        with self._database.read() as connection:
            wanted = _queued_needs(connection)
            workers = live_workers(connection) if wanted else ()
        for text, needs in wanted.items():
            lack = needs.lack(workers)
            alike = _QUEUED & (c.needs == text)
            changed = alike & c.waiting_for.is_distinct_from(lack)
            message = waiting_message(lack, self._settings) if lack else "Queued."
            since = sa.func.coalesce(c.waiting_since, Now()) if lack else None
            for id in self._ids(changed):
                with self._database.write() as connection:
                    which = changed & (c.id == id)
                    self._history.record(
                        connection, which, "log", message, waiting_for=lack, waiting_since=since
                    )
            if lack is None:
                continue
            detail = (
                f"The job waited {seconds:g} s for {lack}, and none came. Start one with "
                "`seamline worker`, or choose from what GET /v1/backends lists."
            )
            overdue = alike & (c.waiting_since < Now() - seconds)
            error = Failure(code=NoWorkerError.code, detail=detail)
            for id in self._ids(overdue):
                with self._database.write() as connection:
                    self._history.end(connection, overdue & (c.id == id), "failed", detail, error=error)

    def _ids(self, which: sa.ColumnElement[bool]) -> list[str]:
        with self._database.read() as connection:
            return list(connection.scalars(sa.select(jobs.c.id).where(which)))

    def _start(self, connection: sa.Connection, id: str, worker_id: str) -> Claim | None:
        row = self._history.record(
            connection,
            (jobs.c.id == id) & _QUEUED,
            "state",
            f"Started on {worker_id}.",
            state="running",
            worker_id=worker_id,
            attempts=jobs.c.attempts + 1,
            started_at=sa.func.coalesce(jobs.c.started_at, Now()),
            waiting_for=None,
            waiting_since=None,
        )
        if row is None:
            return None
        connection.execute(projects.update().where(projects.c.project == row.project).values(served_at=Now()))
        if row.attempts == 1:
            capability = Needs.model_validate_json(row.needs).label
            self._metrics.add(
                connection, Counter("wait_seconds", capability, 1, row.started_at - row.created_at)
            )
        return Claim(Lease(id, row.attempts), row.project, read_job(row), row.likeness)

    def _requeue(self, connection: sa.Connection, lease: Lease, message: str, **changes: Any) -> bool:
        changes |= {"state": "queued", "worker_id": None, "stage": None, "progress": 0}
        self._signals.send(connection, WORK)
        return self._history.record(connection, lease.holds, "state", message, **changes) is not None


def _queued_needs(connection: sa.Connection) -> dict[str, Needs]:
    texts = connection.scalars(sa.select(jobs.c.needs).where(_QUEUED).distinct())
    return {text: Needs.model_validate_json(text) for text in texts}


def _next_job(worker_id: str, served: Sequence[str]) -> sa.Select[Any]:
    """From the project with the fewest running jobs, then the longest unserved: by priority, then age."""
    other = jobs.alias("other")
    running = sa.select(other.c.project).where(other.c.state == "running")
    load = running.add_columns(sa.func.count().label("running")).group_by(other.c.project).subquery()
    in_progress = running.with_only_columns(other.c.likeness).where(other.c.likeness.is_not(None))
    suspect_here = running.where(other.c.worker_id == worker_id, other.c.losses > 0).exists()
    return (
        sa.select(jobs.c.id)
        .join(projects, projects.c.project == jobs.c.project)
        .outerjoin(load, load.c.project == jobs.c.project)
        .where(_QUEUED, jobs.c.needs.in_(served))
        # A job waits for one like it, and then reuses the result.
        .where(jobs.c.likeness.is_(None) | jobs.c.likeness.not_in(in_progress))
        # Jobs that lost a worker together go on apart, so that only the one at fault fails.
        .where((jobs.c.losses == 0) | ~suspect_here)
        .order_by(
            sa.func.coalesce(load.c.running, 0), projects.c.served_at, jobs.c.priority.desc(), jobs.c.id
        )
        .limit(1)
    )
