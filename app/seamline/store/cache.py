"""The pipeline's files by key, for each project apart."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from seamline.store.blobs import Blobs
from seamline.store.database import Database, Now
from seamline.store.tables import cache_entries


@dataclass(frozen=True)
class Cache:
    _database: Database
    _blobs: Blobs

    def get(self, project: str, key: str, into: Path) -> bool:
        c = cache_entries.c
        update = cache_entries.update().where(c.project == project, c.key == key).values(used_at=Now())
        with self._database.write(durable=False) as connection:
            sha256 = connection.scalar(update.returning(c.sha256))
        if sha256 is not None:
            self._blobs.fetch(project, sha256, into)
        return sha256 is not None

    def put(self, project: str, key: str, source: Path, sha256: str | None = None) -> None:
        """Nobody may write to `source` again; a damaged entry shows when it is read."""
        entry = {**vars(self._blobs.put(project, source, sha256, final=True)), "used_at": Now()}
        insert = self._database.insert(cache_entries).values(project=project, key=key, **entry)
        with self._database.write(durable=False) as connection:
            connection.execute(insert.on_conflict_do_update(index_elements=["project", "key"], set_=entry))
