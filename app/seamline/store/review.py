"""Looking after the jobs that no worker is working on."""

from __future__ import annotations

from dataclasses import dataclass

import sqlalchemy as sa

from seamline.errors import NoWorkerError, SeamlineError, WorkerLostError
from seamline.schema.report import Failure
from seamline.store.database import Database, Now
from seamline.store.dispatch import QUEUED_AGAIN, Dispatch, owned
from seamline.store.history import ACTIVE, History
from seamline.store.needs import Needs
from seamline.store.settings import ServiceSettings
from seamline.store.submissions import waiting_message
from seamline.store.tables import jobs
from seamline.store.workers import Workers
from seamline.store.workflows import FAILED, OF_JOB, PENDING, TAKES_SLOT, Workflows, workflows


@dataclass(frozen=True)
class Review:
    _settings: ServiceSettings
    _database: Database
    _history: History
    _workers: Workers
    _workflows: Workflows
    _dispatch: Dispatch

    def note_lost_workers(self, *, trust_silence: bool) -> set[str]:
        """Queue their jobs again. Returns those that had workflows, the rest of which DBOS is to recover."""
        query = sa.select(workflows, jobs.c.worker_id).outerjoin(jobs, OF_JOB).where(PENDING)
        running = self._database.rows(query)
        dead = self._workers.dead({row.executor_id for row in running}, trust_silence=trust_silence)
        limit = self._settings.max_attempts
        detail = (
            f"Workers were lost {limit} times while they ran this job, so it is not tried again. "
            "It may need more memory than they have: look at their logs, and at SEAMLINE_MEMORY_BYTES."
        )
        for row in (row for row in running if row.executor_id in dead and row.name in ("job", "candidate")):
            # One that had not begun did not cause the loss.
            lost = row.worker_id is not None
            if lost and row.recovery_attempts >= limit:
                self._fail(owned(row.workflow_uuid, row.executor_id), WorkerLostError(detail))
            self._dispatch.hand_back(row.workflow_uuid, row.executor_id, "Its worker was lost.", lost=lost)
        return dead

    def match_workflows(self) -> None:
        """An open job lacks a workflow if an earlier release accepted it. One that broke fails its job."""
        lacking = ACTIVE & ~sa.exists().where(workflows.c.workflow_uuid == jobs.c.id)
        query = sa.select(jobs.c.project, jobs.c.id, jobs.c.priority).where(lacking).order_by(jobs.c.id)
        for job in self._database.rows(query):
            with self._database.write(durable=False) as connection:
                left = lacking & (jobs.c.id == job.id) & (jobs.c.state == "running")
                self._history.record(connection, left, "state", "Upgraded. Queued again.", **QUEUED_AGAIN)
                self._workflows.enqueue_job(connection, *job)
        for id in self._database.scalars(sa.select(jobs.c.id).where(FAILED, OF_JOB, ACTIVE)):
            self._fail(
                jobs.c.id == id, SeamlineError("A worker hit an internal error. Its log has the details.")
            )

    def review_waiting(self) -> None:
        """Have each job that no live worker can serve say so, and fail it when its time is up."""
        c, seconds, workers = jobs.c, self._settings.no_worker_seconds, self._workers.live()
        unattended = ACTIVE & ~sa.exists().where(PENDING, TAKES_SLOT, OF_JOB)
        for text in self._database.scalars(sa.select(c.needs).where(unattended).distinct()):
            lack = Needs.model_validate_json(text).lack(workers)
            alike = unattended & (c.needs == text)
            changed = alike & c.waiting_for.is_distinct_from(lack)
            message = waiting_message(lack, self._settings) if lack else "Queued."
            since = sa.func.coalesce(c.waiting_since, Now()) if lack else None
            for id in self._database.scalars(sa.select(c.id).where(changed)):
                with self._database.write() as connection:
                    which = changed & (c.id == id)
                    self._history.record(
                        connection, which, "log", message, waiting_for=lack, waiting_since=since
                    )
            detail = (
                f"The job waited {seconds:g} s for {lack}, and none came. Start one with "
                "`seamline worker`, or choose a backend that a live worker serves."
            )
            overdue = alike & (c.waiting_since < Now() - seconds)
            for id in self._database.scalars(sa.select(c.id).where(overdue)):
                self._fail(overdue & (c.id == id), NoWorkerError(detail))

    def _fail(self, which: sa.ColumnElement[bool], error: SeamlineError) -> None:
        with self._database.write() as connection:
            self._history.end(connection, which, "failed", error.detail, error=Failure.of(error))
