"""What each project uses, and its quotas."""

from __future__ import annotations

import sqlalchemy as sa

from seamline.errors import QuotaError
from seamline.schema.job import Usage
from seamline.store.database import Database
from seamline.store.settings import ServiceSettings
from seamline.store.tables import jobs, projects, uploads


class Projects:
    """A project exists from its first use. In a transaction, lock a job's row before its project's."""

    def __init__(self, database: Database, settings: ServiceSettings) -> None:
        self._database = database
        self._settings = settings

    def usage(self, project: str) -> Usage:
        with self._database.read() as connection:
            stored = connection.scalar(
                sa.select(projects.c.stored_bytes).where(projects.c.project == project)
            )
            return Usage(
                project=project,
                stored_bytes=stored or 0,
                max_stored_bytes=self._settings.max_stored_bytes,
                queued_jobs=count_jobs(connection, project, "queued"),
                max_queued_jobs=self._settings.max_queued_jobs,
                running_jobs=count_jobs(connection, project, "running"),
            )

    def check_room(self, project: str, size: int) -> None:
        """Raise `QuotaError` unless `size` more bytes fit, beside what unfinished uploads hold."""
        if self._settings.max_stored_bytes is not None:
            held = sa.select(sa.func.sum(uploads.c.received)).where(uploads.c.project == project)
            with self._database.read() as connection:
                size += int(connection.scalar(held) or 0)
            self.check_total(self.usage(project).stored_bytes + size)

    def check_total(self, total: int) -> None:
        limit = self._settings.max_stored_bytes
        if limit is not None and total > limit:
            raise QuotaError(
                f"The project would store {total:,} bytes, and may store {limit:,}. "
                "Delete releases, jobs, models or datasets, or have SEAMLINE_MAX_STORED_BYTES raised."
            )

    def charge(self, connection: sa.Connection, project: str, size: int) -> int:
        """Add to the project's stored bytes and return them. Holds its row until the commit."""
        insert = self._database.insert(projects).values(project=project, stored_bytes=size)
        upsert = insert.on_conflict_do_update(
            index_elements=["project"], set_={"stored_bytes": projects.c.stored_bytes + size}
        )
        return int(connection.execute(upsert.returning(projects.c.stored_bytes)).scalar_one())


def count_jobs(connection: sa.Connection, project: str, state: str) -> int:
    query = sa.select(sa.func.count()).where(jobs.c.state == state, jobs.c.project == project)
    return connection.execute(query).scalar_one()
