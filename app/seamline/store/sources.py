"""Uploaded models and datasets."""

from __future__ import annotations

import json
import math
import zlib
from pathlib import Path
from typing import Any, Generic, TypeVar

import sqlalchemy as sa

from seamline.errors import ConflictError, NotFoundError
from seamline.export.archive import sha256_of
from seamline.schema.description import DatasetDescription, Inspection
from seamline.schema.job import Dataset, Model, Page
from seamline.store import tables
from seamline.store.blobs import Blobs
from seamline.store.database import Database, Now, moment
from seamline.store.history import ACTIVE
from seamline.store.paging import bad_cursor, read_page
from seamline.store.projects import Projects
from seamline.store.released import refuse_if_released

T = TypeVar("T", Model, Dataset)


class _Sources(Generic[T]):
    noun: str
    table: sa.Table
    document: type[T]

    def __init__(self, database: Database, blobs: Blobs, projects: Projects) -> None:
        self._database = database
        self._blobs = blobs
        self._projects = projects
        self._columns = [column for column in self.table.c if column.name != "inspection"]

    def get(self, project: str, id: str) -> T:
        row = self._database.first(sa.select(*self._columns).where(self._is(project, id)))
        if row is None:
            raise self._missing(id)
        return self._read(row)

    def touch(self, project: str, id: str, name: str = "") -> T | None:
        """For a repeated upload: what the project has under this hash, now kept longer and renamed."""
        c = tables.blobs.c
        damaged = sa.exists().where(c.project == project, c.sha256 == id, c.damaged)
        update = self.table.update().where(self._is(project, id), ~damaged)
        update = update.values(used_at=Now(), name=name or self.table.c.name)
        with self._database.write() as connection:
            row = connection.execute(update.returning(*self._columns)).first()
        return None if row is None else self._read(row)

    def list(self, project: str, *, limit: int = 50, cursor: str | None = None) -> Page[T]:
        """Newest first."""
        c = self.table.c
        query = sa.select(*self._columns).where(c.project == project)
        if cursor:
            query = query.where(sa.tuple_(c.created_at, c.id) < _position(cursor))
        query = query.order_by(c.created_at.desc(), c.id.desc())
        rows, next_cursor = read_page(self._database, query, limit, lambda r: f"{r.created_at!r}_{r.id}")
        return Page(items=tuple(map(self._read, rows)), next_cursor=next_cursor)

    def delete(self, project: str, id: str) -> None:
        """Ended jobs keep their artifacts. Raises `ConflictError` while a job or a release needs the file."""
        jobs, cache = tables.jobs, tables.cache_entries
        users = sa.select(jobs.c.id).where(ACTIVE, jobs.c.project == project, self._named_in(jobs, id))
        # An entry that does not say what it was made from may be from this file.
        derived = self._named_in(cache, id) | cache.c.model_id.is_(None)
        with self._database.write() as connection:
            size = connection.scalar(
                self.table.delete().where(self._is(project, id)).returning(self.table.c.size)
            )
            if size is None:
                raise self._missing(id)
            if user := connection.scalar(users.limit(1)):
                raise ConflictError(
                    f"Job {user} needs this {self.noun}. Cancel it, or wait until it has ended."
                )
            refuse_if_released(connection, project, self.noun, id)
            connection.execute(cache.delete().where(cache.c.project == project, derived))
            self._projects.charge(connection, project, -size)

    def use(self, connection: sa.Connection, project: str, id: str) -> str:
        """Keep it from being deleted until the commit, and return its name."""
        update = self.table.update().where(self._is(project, id)).values(used_at=Now())
        name = connection.scalar(update.returning(self.table.c.name))
        if name is None:
            raise self._missing(id)
        return str(name)

    def _add(self, project: str, path: Path, name: str, sha256: str | None, **columns: Any) -> T:
        sha256 = sha256 or sha256_of(path)
        if known := self.touch(project, sha256, name):
            return known
        self._projects.check_total(self._projects.usage(project).stored_bytes + path.stat().st_size)
        insert = self._database.insert(self.table).values(
            project=project, id=sha256, name=name, created_at=Now(), used_at=Now(), **columns
        )
        with self._blobs.storing(project, path, sha256) as (connection, blob):
            if connection.scalar(
                insert.values(size=blob.size).on_conflict_do_nothing().returning(self.table.c.id)
            ):
                self._projects.check_total(self._projects.charge(connection, project, blob.size))
        return self.get(project, sha256)

    def _is(self, project: str, id: str) -> sa.ColumnElement[bool]:
        return (self.table.c.project == project) & (self.table.c.id == id)

    def _named_in(self, table: sa.Table, id: str) -> sa.ColumnElement[bool]:
        return sa.or_(*(column == id for column in table.c if column.name.endswith(f"{self.noun}_id")))

    def _missing(self, id: str) -> NotFoundError:
        return NotFoundError(f"There is no {self.noun} '{id[:80]}'. Upload it, and use the id that it gets.")

    def _read(self, row: sa.Row[Any]) -> T:
        own = {"id": row.id, "name": row.name, "size": row.size, "created_at": moment(row.created_at)}
        return self.document.model_validate(json.loads(row.description) | own)


class Models(_Sources[Model]):
    noun, table, document = "model", tables.models, Model

    def add(
        self, project: str, path: Path, inspection: Inspection, *, name: str = "", sha256: str | None = None
    ) -> Model:
        packed = zlib.compress(inspection.model_dump_json().encode(), level=1)
        description = inspection.description.model_dump_json()
        return self._add(project, path, name, sha256, description=description, inspection=packed)

    def inspection(self, project: str, id: str) -> Inspection:
        with self._database.read() as connection:
            packed = connection.scalar(sa.select(self.table.c.inspection).where(self._is(project, id)))
        if packed is None:
            raise self._missing(id)
        return Inspection.model_validate_json(zlib.decompress(packed))


class Datasets(_Sources[Dataset]):
    noun, table, document = "dataset", tables.datasets, Dataset

    def add(
        self,
        project: str,
        path: Path,
        description: DatasetDescription,
        *,
        name: str = "",
        sha256: str | None = None,
    ) -> Dataset:
        return self._add(project, path, name, sha256, description=description.model_dump_json())


def _position(cursor: str) -> tuple[float, str]:
    time, _, id = cursor.partition("_")
    try:
        if id and math.isfinite(float(time)):
            return float(time), id
    except ValueError:
        pass
    raise bad_cursor()
