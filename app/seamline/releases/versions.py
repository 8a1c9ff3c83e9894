"""Making, finding and deleting the versions of a name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from seamline.errors import ConflictError
from seamline.releases.change import Origin, changing
from seamline.releases.documents import Compile
from seamline.schema.job import Page
from seamline.schema.release import Release, ReleaseName, ReleaseProvenance, ReleaseRequest
from seamline.store import Store
from seamline.store.database import moment
from seamline.store.paging import number_in, read_page
from seamline.store.released import find_release, latest_version
from seamline.store.tables import aliases, jobs, release_names, releases


@dataclass(frozen=True)
class Versions:
    _store: Store

    def create(self, origin: Origin, request: ReleaseRequest) -> tuple[Release, bool]:
        """The next version, and True; or the one that the idempotency key made before, and False."""
        store, project = self._store, origin.project
        # Read before the transaction, which must not wait for the blob store.
        compiled = Compile.read(store, project, request.job_id)
        with changing(store, project) as (connection, now):
            if earlier := _earlier(connection, origin, request):
                return _read(connection, project, [earlier])[0], False
            release = compiled.release(
                request.name, self._next(connection, project, request.name), origin.actor, moment(now)
            )
            self._keep(connection, project, release)
            row = release.model_dump(include={column.name for column in releases.c}) | {
                "project": project,
                "created_at": now,
                "idempotency_key": origin.idempotency_key,
                "document": release.model_dump_json(),
                "provenance": compiled.provenance(release).model_dump_json(),
            }
            connection.execute(releases.insert(), row)
        return release, True

    def get(self, project: str, name: str, version_or_alias: str) -> Release:
        with self._store.database.read() as connection:
            return _read(connection, project, [find_release(connection, project, name, version_or_alias)])[0]

    def provenance(self, project: str, name: str, version_or_alias: str) -> ReleaseProvenance:
        with self._store.database.read() as connection:
            row = find_release(connection, project, name, version_or_alias)
        return ReleaseProvenance.model_validate_json(row.provenance)

    def list(self, project: str, name: str, *, limit: int = 50, cursor: str | None = None) -> Page[Release]:
        """Newest first."""
        c, database = releases.c, self._store.database
        query = sa.select(c.name, c.version, c.document).where(c.project == project, c.name == name)
        if cursor:
            query = query.where(c.version < number_in(cursor))
        rows, next_cursor = read_page(
            database, query.order_by(c.version.desc()), limit, lambda r: str(r.version)
        )
        with database.read() as connection:
            if not rows:
                latest_version(connection, project, name)
            return Page[Release](items=_read(connection, project, rows), next_cursor=next_cursor)

    def names(self, project: str, *, limit: int = 50, cursor: str | None = None) -> Page[ReleaseName]:
        """In alphabetical order."""
        c, database = releases.c, self._store.database
        query = sa.select(
            c.name,
            sa.func.count().label("versions"),
            sa.func.max(c.version).label("latest_version"),
            sa.func.max(c.created_at).label("released_at"),
        ).where(c.project == project, c.name > (cursor or ""))
        rows, next_cursor = read_page(
            database, query.group_by(c.name).order_by(c.name), limit, lambda r: r.name
        )
        with database.read() as connection:
            found = _aliases(connection, project, rows)
        items = tuple(
            ReleaseName(
                **row._asdict() | {"released_at": moment(row.released_at), "aliases": found[row.name]}
            )
            for row in rows
        )
        return Page[ReleaseName](items=items, next_cursor=next_cursor)

    def delete(self, project: str, name: str, version: int) -> None:
        """Its job, model and samples stay, and are like any others again."""
        c = releases.c
        with changing(self._store, project) as (connection, _):
            (release,) = _read(connection, project, [find_release(connection, project, name, str(version))])
            if release.aliases:
                raise ConflictError(
                    f"The alias '{release.aliases[0]}' points to {release.reference}. "
                    "Move or delete the alias first."
                )
            connection.execute(
                releases.delete().where(c.project == project, c.name == name, c.version == version)
            )

    def _next(self, connection: sa.Connection, project: str, name: str) -> int:
        last = release_names.c.last_version
        insert = self._store.database.insert(release_names).values(project=project, name=name, last_version=1)
        upsert = insert.on_conflict_do_update(index_elements=["project", "name"], set_={last.name: last + 1})
        return int(connection.execute(upsert.returning(last)).scalar_one())

    def _keep(self, connection: sa.Connection, project: str, release: Release) -> None:
        """Hold off deletions until the commit. The rows are locked in a submission's order."""
        job = sa.select(jobs.c.id).where(jobs.c.id == release.job_id).with_for_update(read=True)
        if connection.scalar(job) is None:
            raise ConflictError(f"Job {release.job_id} has just been deleted.")
        self._store.models.use(connection, project, release.model_id)
        for id in sorted(filter(None, (release.dataset_id, release.calibration_dataset_id))):
            self._store.datasets.use(connection, project, id)


def _earlier(connection: sa.Connection, origin: Origin, request: ReleaseRequest) -> sa.Row[Any] | None:
    if origin.idempotency_key is None:
        return None
    c = releases.c
    query = sa.select(releases).where(
        c.project == origin.project, c.idempotency_key == origin.idempotency_key
    )
    row = connection.execute(query).first()
    if row is not None and (row.name, row.job_id) != (request.name, request.job_id):
        raise ConflictError(
            f"This Idempotency-Key was used for a different request ({row.name}@{row.version}). "
            "Use a new one."
        )
    return row


def _aliases(
    connection: sa.Connection, project: str, rows: Sequence[sa.Row[Any]]
) -> dict[str, dict[str, int]]:
    """For the name of each row, the version of each alias."""
    found: dict[str, dict[str, int]] = {row.name: {} for row in rows}
    query = sa.select(aliases).where(aliases.c.project == project, aliases.c.name.in_(found))
    for row in connection.execute(query.order_by(aliases.c.alias)):
        found[row.name][row.alias] = row.version
    return found


def _read(connection: sa.Connection, project: str, rows: Sequence[sa.Row[Any]]) -> tuple[Release, ...]:
    found = _aliases(connection, project, rows)
    return tuple(
        Release.model_validate_json(row.document).model_copy(
            update={"aliases": tuple(alias for alias, to in found[row.name].items() if to == row.version)}
        )
        for row in rows
    )
