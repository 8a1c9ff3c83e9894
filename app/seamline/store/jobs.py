"""Jobs as their owners see them. Another project's job looks like one that does not exist."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from seamline.errors import ConflictError, DiskFullError, NotFoundError, UnavailableError, choices
from seamline.schema.job import Artifact, Delivery, Event, Job, JobRequest, Page, State
from seamline.schema.options import Kind
from seamline.schema.report import Report
from seamline.store import tables
from seamline.store.blobs import Blobs
from seamline.store.database import Database, moment
from seamline.store.history import ACTIVE, History, read_job
from seamline.store.paging import bad_cursor, read_page
from seamline.store.projects import Projects
from seamline.store.released import refuse_if_released
from seamline.store.submissions import Submission, Submissions
from seamline.store.tables import job_events, job_labels, jobs, webhook_deliveries

_COMMON = 2000
_GET = sa.select(jobs).where(jobs.c.id == sa.bindparam("id"), jobs.c.project == sa.bindparam("project"))


@dataclass(frozen=True)
class Jobs:
    _database: Database
    _blobs: Blobs
    _projects: Projects
    _history: History
    _submissions: Submissions

    def submit(
        self, project: str, request: JobRequest, *, actor: str = "", idempotency_key: str | None = None
    ) -> Submission:
        """Checks ids, quotas, the baseline and the webhook. The caller checks options against the model."""
        return self._submissions.submit(project, request, actor, idempotency_key)

    def get(self, project: str, id: str) -> Job:
        row = self._database.first(_GET, id=id, project=project)
        if row is None:
            raise _missing(id)
        return read_job(row)

    def list(
        self,
        project: str,
        *,
        state: State | None = None,
        kind: Kind | None = None,
        model_id: str | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Page[Job]:
        """Newest first. A job must pass every filter."""
        given = {"state": state, "kind": kind, "model_id": model_id}
        filters = [self._having(project, jobs.c[name], v) for name, v in given.items() if v is not None]
        filters += [_labelled(project, *label) for label in (labels or {}).items()]
        # A page walks the index of the rarest filter, so it costs the same however many jobs there are.
        # Left to choose, SQLite reads every job for a pair like branch=main and commit=4f2a.
        rarest, *others = self._by_rarity(filters or [self._having(project, jobs.c.project, project)])
        query = sa.select(jobs).where(rarest.picks, *(other.test for other in others))
        order = rarest.job_id
        if order is not jobs.c.id:
            query = query.where(order == jobs.c.id)
        if cursor:
            if not re.fullmatch(r"job_[0-9a-f]+", cursor):
                raise bad_cursor()
            query = query.where(order < cursor)
        rows, next_cursor = read_page(self._database, query.order_by(order.desc()), limit, lambda row: row.id)
        return Page[Job](items=tuple(map(read_job, rows)), next_cursor=next_cursor)

    def cancel(self, project: str, id: str) -> Job:
        """The job ends at once, and its worker then stops the work. An ended job stays as it is."""
        with self._database.write() as connection:
            self._history.end(connection, _is(project, id), "cancelled", "Cancelled.")
        job = self.get(project, id)
        # A workflow that is left in its queue ends as soon as it starts.
        with contextlib.suppress(UnavailableError, DiskFullError):
            self._submissions.workflows.cancel_waiting(id)
        return job

    def delete(self, project: str, id: str) -> None:
        """Remove an ended job with its log and artifacts."""
        sizes = sa.select(sa.func.sum(tables.artifacts.c.size)).where(tables.artifacts.c.job_id == id)
        users = sa.select(jobs.c.id).where(ACTIVE, jobs.c.project == project, jobs.c.baseline_id == id)
        with self._database.write() as connection:
            row = connection.execute(
                sa.select(jobs.c.ended_at).where(_is(project, id)).with_for_update()
            ).first()
            if row is None:
                raise _missing(id)
            if row.ended_at is None:
                raise ConflictError("The job has not ended. Cancel it first.")
            if user := connection.scalar(users.limit(1)):
                raise ConflictError(f"Job {user} is compared against this one. Wait until it has ended.")
            refuse_if_released(connection, project, "job", id)
            self._projects.charge(connection, project, -int(connection.scalar(sizes) or 0))
            connection.execute(jobs.delete().where(jobs.c.id == id))

    def events(self, project: str, id: str, *, after: int = 0, limit: int = 1000) -> tuple[Event, ...]:
        """The log, oldest first. `store.signals.watch(id)` tells when there is more."""
        c = job_events.c
        query = sa.select(job_events).where(c.job_id == id, c.project == project, c.id > min(after, 2**62))
        rows = self._database.rows(query.order_by(c.id).limit(limit))
        if not rows:
            self.get(project, id)
        return tuple(Event.model_validate(row._asdict() | {"at": moment(row.at)}) for row in rows)

    def artifacts(self, project: str, id: str) -> tuple[Artifact, ...]:
        """All of them or, until the job ends, none. `store.blobs.stream` gives the bytes."""
        c = tables.artifacts.c
        query = sa.select(c.name, c.size, c.sha256).where(c.job_id == id, c.project == project)
        rows = self._database.rows(query)
        if not rows:
            self.get(project, id)
        return tuple(Artifact(**row._asdict()) for row in sorted(rows))

    def artifact(self, project: str, id: str, name: str) -> Artifact:
        # The state is read first: a job that had ended by then has all its artifacts.
        job = self.get(project, id)
        if not job.ended:
            raise ConflictError(f"The job is {job.state}. Wait until it has ended.")
        found = {artifact.name: artifact for artifact in self.artifacts(project, id)}
        if not found:
            cause = f"failed before it had any: {job.error.detail}" if job.error else "was cancelled."
            raise NotFoundError(f"The job has no artifacts, because it {cause}")
        if name not in found:
            raise NotFoundError(f"The job has no artifact '{name[:80]}'. {choices(name[:80], found)}")
        return found[name]

    def report(self, project: str, id: str) -> Report:
        stored = self.artifact(project, id, "report.json")
        return Report.model_validate_json(self._blobs.read(project, stored.sha256))

    def delivery(self, project: str, id: str) -> Delivery:
        c = webhook_deliveries.c
        query = sa.select(c.url, c.state, c.attempts, c.detail).where(c.job_id == id, c.project == project)
        row = self._database.first(query)
        if row is None:
            self.get(project, id)
            raise NotFoundError("The job was submitted without a webhook.")
        return Delivery(**row._asdict())

    def _having(self, project: str, column: sa.Column[str], value: str) -> _Filter:
        # SQLite has no statistics, and could walk a common value's index. None serves a concatenation.
        tested = sa.type_coerce(column.concat(""), column.type) if self._database.is_sqlite else column
        return _Filter(jobs.c.id, (jobs.c.project == project) & (column == value), tested == value)

    def _by_rarity(self, filters: Sequence[_Filter]) -> Sequence[_Filter]:
        if len(filters) == 1:
            return filters
        with self._database.read() as connection:
            return sorted(filters, key=lambda each: connection.scalar(each.count()) or 0)


@dataclass(frozen=True)
class _Filter:
    """`picks` finds its jobs in an index that is ordered by `job_id`; `test` judges one found otherwise."""

    job_id: sa.ColumnElement[str]
    picks: sa.ColumnElement[bool]
    test: sa.ColumnElement[bool]

    def count(self) -> sa.Select[int]:
        first = sa.select(self.job_id).where(self.picks).limit(_COMMON)
        return sa.select(sa.func.count()).select_from(first.subquery())


def _labelled(project: str, name: str, value: str) -> _Filter:
    c = job_labels.c
    picks = sa.and_(c.project == project, c.name == name, c.value == value)
    return _Filter(c.job_id, picks, sa.exists().where(picks, c.job_id == jobs.c.id).correlate(jobs))


def _is(project: str, id: str) -> sa.ColumnElement[bool]:
    return (jobs.c.id == id) & (jobs.c.project == project)


def _missing(id: str) -> NotFoundError:
    return NotFoundError(f"There is no job '{id[:80]}'. It may have been deleted.")
