"""Changing a job. Each change is an event in its log, and wakes whoever watches it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from seamline.schema.job import Job, State
from seamline.schema.report import Failure
from seamline.store.database import Now, moment
from seamline.store.metrics import Counter, Metrics
from seamline.store.signals import WORK, Signals
from seamline.store.tables import job_blobs, job_events, jobs, webhook_deliveries

ACTIVE = jobs.c.state.in_(("queued", "running"))

_MAX_MESSAGE = 4000
_COLUMNS = [str(column.name) for column in jobs.c]


class History:
    def __init__(self, signals: Signals, metrics: Metrics) -> None:
        self._signals = signals
        self._metrics = metrics

    def record(
        self,
        connection: sa.Connection,
        which: sa.ColumnElement[bool],
        type: str,
        message: str,
        **changes: Any,
    ) -> sa.Row[Any] | None:
        """Change the one job that `which` selects. None: there is none, or it has ended."""
        update = jobs.update().where(which, jobs.c.ended_at.is_(None))
        update = update.values(events=jobs.c.events + 1, message=message[:_MAX_MESSAGE], **changes)
        row = connection.execute(update.returning(jobs)).first()
        if row is not None:
            same = {name: row._mapping[name] for name in ("project", "state", "stage", "progress", "message")}
            connection.execute(
                job_events.insert().values(at=Now()),
                {"job_id": row.id, "id": row.events, "type": type, **same},
            )
            self._signals.send(connection, row.id)
        return row

    def end(
        self,
        connection: sa.Connection,
        which: sa.ColumnElement[bool],
        state: State,
        message: str,
        *,
        error: Failure | None = None,
        counters: Sequence[Counter] = (),
        **changes: Any,
    ) -> sa.Row[Any] | None:
        """The only way in which a job ends, so it ends once."""
        counted = [*counters, Counter("jobs_ended", state)]
        if error is not None:
            example = json.dumps(error.example) if error.example else None
            changes |= {"error_code": error.code, "error_detail": error.detail, "error_example": example}
            counted.append(Counter("failures", error.code))
        row = self.record(
            connection, which, "state", message, state=state, ended_at=Now(), waiting_for=None, **changes
        )
        if row is not None:
            connection.execute(job_blobs.delete().where(job_blobs.c.job_id == row.id))
            due = webhook_deliveries.update().where(webhook_deliveries.c.job_id == row.id)
            connection.execute(due.values(state="pending"))
            self._signals.send(connection, WORK)
            self._metrics.add(connection, *counted)
        return row


def delay_end(connection: sa.Connection, job_id: str) -> bool:
    """Keep the job from ending until the commit. False: it has ended."""
    query = sa.select(jobs.c.id).where(jobs.c.id == job_id, ACTIVE).with_for_update(read=True)
    return connection.scalar(query) is not None


def read_job(row: sa.Row[Any]) -> Job:
    """From a row that begins with a job's columns."""
    fields = dict(zip(_COLUMNS, row, strict=False))
    for name in ("options", "labels", "summary", "error_example"):
        fields[name] = fields[name] and json.loads(fields[name])
    for name in ("created_at", "started_at", "ended_at"):
        fields[name] = fields[name] and moment(fields[name])
    if code := fields["error_code"]:
        fields["error"] = Failure(code=code, detail=fields["error_detail"], example=fields["error_example"])
    return Job.model_validate(fields)
