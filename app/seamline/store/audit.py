"""The record of who did what."""

from __future__ import annotations

import sqlalchemy as sa

from seamline.schema.access import AuditEntry
from seamline.schema.job import Page
from seamline.store.database import Database, Now, moment
from seamline.store.paging import number_in, read_page
from seamline.store.tables import audit


class Audit:
    def __init__(self, database: Database) -> None:
        self._database = database

    def record(self, project: str, actor: str, action: str, target: str, request_id: str = "") -> None:
        insert = audit.insert().values(
            project=project, at=Now(), actor=actor, action=action, target=target, request_id=request_id
        )
        with self._database.write() as connection:
            connection.execute(insert)

    def list(self, project: str, *, limit: int = 50, cursor: str | None = None) -> Page[AuditEntry]:
        """Newest first."""
        query = sa.select(audit).where(audit.c.project == project)
        if cursor:
            query = query.where(audit.c.id < number_in(cursor))
        query = query.order_by(audit.c.id.desc())
        rows, next_cursor = read_page(self._database, query, limit, lambda row: str(row.id))
        entries = tuple(AuditEntry(**row._asdict() | {"at": moment(row.at)}) for row in rows)
        return Page[AuditEntry](items=entries, next_cursor=next_cursor)
