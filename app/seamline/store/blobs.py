"""Files by project and content."""

from __future__ import annotations

import contextlib
import hashlib
import re
import secrets
from collections.abc import Iterator, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from seamline.errors import DamagedFileError, DiskFullError, JobCancelledError, NotFoundError, QuotaError
from seamline.export.archive import sha256_of
from seamline.store.database import Database, Now
from seamline.store.history import delay_end
from seamline.store.objects import Objects
from seamline.store.tables import blobs, job_blobs, metadata

PREFIX = "projects"
_UNUSED = [
    ~sa.exists().where(*(element.parent == element.column for element in key.elements))
    for table in metadata.sorted_tables
    for key in table.foreign_key_constraints
    if key.referred_table is blobs
]


@dataclass(frozen=True)
class Blob:
    sha256: str
    size: int


class Blobs:
    """A blob lasts while a row refers to it. The first such row is committed with it."""

    def __init__(self, database: Database, objects: Objects) -> None:
        self._database = database
        self._objects = objects

    def put(
        self, project: str, source: Path, sha256: str | None = None, *, job_id: str, final: bool = False
    ) -> Blob:
        """Store a file at least until this job ends."""
        with self.storing(project, source, sha256, final=final, durable=False) as (connection, blob):
            self._hold(connection, project, job_id, {blob.sha256})
        return blob

    @contextlib.contextmanager
    def storing(
        self, project: str, source: Path, sha256: str | None, *, final: bool = False, durable: bool = True
    ) -> Iterator[tuple[sa.Connection, Blob]]:
        """Store a file, unless the project has it, and yield the transaction in which to refer to it.

        Pass `sha256` only if it is not a user's word. `final` promises that nobody writes to the file
        again, so that a folder can link it and not copy it.
        """
        blob = Blob(sha256 or sha256_of(source), source.stat().st_size)
        with self._database.write(durable=durable) as connection:
            if _lock_whole(connection, project, {blob.sha256}):
                yield connection, blob
                return
            replaced = connection.scalar(sa.select(blobs.c.location).where(_is(project, blob.sha256)))
        # No location is used twice, so the removal of an earlier copy cannot hit this one.
        location = f"{PREFIX}/{_folder(project)}/{blob.sha256}.{secrets.token_hex(6)}"
        self._objects.put(location, source, final=final)
        copy = {"location": location, "used_at": Now(), "damaged": False}
        upsert = (
            self._database.insert(blobs)
            .values(project=project, **vars(blob), **copy)
            .on_conflict_do_update(index_elements=["project", "sha256"], set_=copy, where=blobs.c.damaged)
        )
        try:
            with self._database.write(durable=durable) as connection:
                kept = connection.scalar(upsert.returning(blobs.c.location))
                yield connection, blob
        except (QuotaError, DiskFullError, JobCancelledError):
            # Not after an outage, in which the commit may have gone through.
            self._objects.delete(location)
            raise
        if spare := replaced if kept else location:
            self._objects.delete(spare)

    def keep(self, project: str, hashes: Set[str], *, job_id: str) -> bool:
        """Keep these blobs until this job ends. False if one of them is not stored whole."""
        with self._database.write(durable=False) as connection:
            if (whole := _lock_whole(connection, project, hashes)) and hashes:
                self._hold(connection, project, job_id, hashes)
        return whole

    def remove_unused(self, project: str | None = None) -> None:
        query = sa.select(blobs.c.location).where(*_UNUSED)
        for location in self._database.scalars(query.where(blobs.c.project == project) if project else query):
            # The foreign keys save a blob that has found a use meanwhile.
            with contextlib.suppress(sa.exc.IntegrityError):
                with self._database.write() as connection:
                    connection.execute(blobs.delete().where(blobs.c.location == location))
                self._objects.delete(location)

    def stream(self, project: str, sha256: str, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        """The bytes from `start` up to, not including, `end`, about a MiB at a time."""
        row = self._row(project, sha256)
        return self._objects.stream(row.location, start, end if end is None else min(end, row.size))

    def read(self, project: str, sha256: str) -> bytes:
        return b"".join(self.stream(project, sha256))

    def fetch(self, project: str, sha256: str, into: Path) -> None:
        """Copy a blob to a file, and check it."""
        try:
            with self._noting_damage(project, sha256):
                self._objects.get(self._row(project, sha256).location, into)
            self.check(project, sha256, into)
        except BaseException:
            into.unlink(missing_ok=True)
            raise

    def link(self, project: str, sha256: str, into: Path) -> None:
        """Like `fetch` without the check, for a file that nobody writes to: a folder need not copy it."""
        with self._noting_damage(project, sha256):
            self._objects.get(self._row(project, sha256).location, into, final=True)

    def check(self, project: str, sha256: str, file: Path) -> None:
        with self._noting_damage(project, sha256):
            if sha256_of(file) != sha256:
                raise DamagedFileError(
                    f"The stored file {sha256[:12]} is damaged. If it is a model or dataset, upload it again."
                )

    @contextlib.contextmanager
    def _noting_damage(self, project: str, sha256: str) -> Iterator[None]:
        try:
            yield
        except DamagedFileError:
            # The next `put` of this content replaces the copy.
            with self._database.write() as connection:
                connection.execute(blobs.update().where(_is(project, sha256)).values(damaged=True))
            raise

    def _hold(self, connection: sa.Connection, project: str, job_id: str, hashes: Set[str]) -> None:
        if not delay_end(connection, job_id):
            raise JobCancelledError("The job has ended.")
        rows = [{"job_id": job_id, "project": project, "sha256": sha256} for sha256 in sorted(hashes)]
        connection.execute(self._database.insert(job_blobs).on_conflict_do_nothing(), rows)

    def _row(self, project: str, sha256: str) -> sa.Row[Any]:
        row = self._database.first(sa.select(blobs).where(_is(project, sha256)))
        if row is None:
            raise NotFoundError("The file is no longer stored.")
        return row


def _lock_whole(connection: sa.Connection, project: str, hashes: Set[str]) -> bool:
    update = blobs.update().where(blobs.c.project == project, blobs.c.sha256.in_(hashes), ~blobs.c.damaged)
    return connection.execute(update.values(used_at=Now())).rowcount == len(hashes)


def _is(project: str, sha256: str) -> sa.ColumnElement[bool]:
    return (blobs.c.project == project) & (blobs.c.sha256 == sha256)


def _folder(project: str) -> str:
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,62}", project):
        return project
    return "_" + hashlib.sha256(project.encode(errors="replace")).hexdigest()[:32]
