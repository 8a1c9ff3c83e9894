"""Accepting a job."""

from __future__ import annotations

import json
import secrets
import time
from dataclasses import dataclass

import sqlalchemy as sa

from seamline.errors import ConflictError, InputError, QueueFullError
from seamline.pipeline.source import digest
from seamline.reuse.key import request_key
from seamline.schema.job import Job, JobRequest
from seamline.schema.options import Options
from seamline.store.database import Database, Now
from seamline.store.history import History, read_job
from seamline.store.needs import Needs
from seamline.store.projects import Projects, count_jobs
from seamline.store.released import Baseline, pin_baseline
from seamline.store.settings import ServiceSettings
from seamline.store.signals import WORK, Signals
from seamline.store.sources import Datasets, Models
from seamline.store.tables import idempotency_keys, job_labels, jobs, webhook_deliveries
from seamline.store.webhooks import check_webhook
from seamline.store.workers import live_workers
from seamline.store.workflows import Workflows

_MAX_KEY_LENGTH = 255


@dataclass(frozen=True)
class Submission:
    job: Job
    created: bool
    """False when an idempotency key named an earlier job."""


def waiting_message(lack: str, settings: ServiceSettings) -> str:
    return f"Waiting for {lack}. The job fails if none comes within {settings.no_worker_seconds:g} s."


@dataclass(frozen=True)
class Submissions:
    settings: ServiceSettings
    database: Database
    signals: Signals
    history: History
    projects: Projects
    models: Models
    datasets: Datasets
    workflows: Workflows

    def submit(self, project: str, request: JobRequest, actor: str, key: str | None) -> Submission:
        if key is not None and not 0 < len(key) <= _MAX_KEY_LENGTH:
            raise InputError(f"An Idempotency-Key has 1 to {_MAX_KEY_LENGTH} characters. Use a UUID.")
        if request.webhook is not None:
            check_webhook(request.webhook, self.settings)
        request_sha256 = digest(request.model_dump(mode="json", exclude_defaults=True))
        with self.database.write() as connection:
            self.database.lock(connection, f"submit {digest(project)}")
            if key is not None and (earlier := _earlier(connection, project, key, request_sha256)):
                return Submission(earlier, created=False)
            job = self._insert(connection, project, request, actor)
            if key is not None:
                row = {"project": project, "key": key, "request_sha256": request_sha256, "job_id": job.id}
                connection.execute(idempotency_keys.insert(), row)
            self.signals.send(connection, WORK)
        return Submission(job, created=True)

    def _insert(self, connection: sa.Connection, project: str, request: JobRequest, actor: str) -> Job:
        options = request.options()
        if not options.backends:
            options = options.model_copy(update={"backend": self.settings.default_backend})
        baseline = pin_baseline(connection, project, options.gates.no_regression_against)
        model_name = self.models.use(connection, project, request.model_id)
        # In one order, so that two submissions cannot wait for each other's rows.
        for dataset_id in sorted(id for id in _datasets(request) if id is not None):
            self.datasets.use(connection, project, dataset_id)
        self._check_quotas(connection, project)

        # Ids sort by time, so they order the pages without telling how many jobs there are.
        id = f"job_{time.time_ns() // 1000:014x}{secrets.token_hex(6)}"
        needs = Needs.of(options)
        row = {
            **request.model_dump(
                include={"kind", "model_id", "dataset_id", "calibration_dataset_id", "priority"}
            ),
            **dict.fromkeys(("progress", "attempts", "events"), 0),
            "id": id,
            "project": project,
            "state": "queued",
            "message": "",
            "model_name": model_name,
            "baseline_id": baseline.job_id,
            "baseline_release": baseline.release,
            "options": options.model_dump_json(exclude_unset=True),
            "labels": json.dumps(request.labels),
            "needs": needs.model_dump_json(),
            "likeness": _request_key(project, request, options, baseline),
            "submitted_by": actor,
        }
        connection.execute(jobs.insert().values(created_at=Now()), row)
        self.workflows.enqueue_job(connection, project, id, request.priority)
        owner = {"job_id": id, "project": project}
        if request.labels:
            labels = [{**owner, "name": name, "value": value} for name, value in request.labels.items()]
            connection.execute(job_labels.insert(), labels)
        if request.webhook is not None:
            fresh = {"state": "waiting", "attempts": 0, "detail": ""}
            connection.execute(webhook_deliveries.insert(), owner | fresh | request.webhook.model_dump())

        lack = needs.lack(live_workers(connection))
        waiting = {"waiting_for": lack, "waiting_since": Now()} if lack else {}
        message = waiting_message(lack, self.settings) if lack else "Queued."
        queued = self.history.record(connection, jobs.c.id == id, "state", message, **waiting)
        assert queued is not None
        return read_job(queued)

    def _check_quotas(self, connection: sa.Connection, project: str) -> None:
        self.projects.check_total(self.projects.charge(connection, project, 0))
        if count_jobs(connection, project, "queued") >= self.settings.max_queued_jobs:
            raise QueueFullError(
                f"The project has {self.settings.max_queued_jobs} jobs waiting, which is its limit "
                "(SEAMLINE_MAX_QUEUED_JOBS). Submit again when some have started, or cancel some."
            )


def _datasets(request: JobRequest) -> list[str | None]:
    return [request.dataset_id, request.calibration_dataset_id]


def _request_key(project: str, request: JobRequest, options: Options, baseline: Baseline) -> str | None:
    """Equal for jobs that would give one result on one worker. None: reuse nothing."""
    if not options.cache:
        return None
    return request_key(request.model_id, _datasets(request), options, project, baseline.release or "")


def _earlier(connection: sa.Connection, project: str, key: str, request_sha256: str) -> Job | None:
    keys = idempotency_keys.c
    query = sa.select(jobs, keys.request_sha256).join(idempotency_keys)
    row = connection.execute(query.where(keys.project == project, keys.key == key)).first()
    if row is not None and row.request_sha256 != request_sha256:
        raise ConflictError(
            f"This Idempotency-Key was used for a different request (job {row.id}). Use a new one."
        )
    return None if row is None else read_job(row)
