"""Which workers are alive, and what they offer."""

from __future__ import annotations

import json
from collections.abc import Collection

import sqlalchemy as sa

from seamline.schema.job import Worker
from seamline.store.database import Database, Now, moment
from seamline.store.tables import workers
from seamline.store.workflows import PENDING, TAKES_SLOT, workflows

_DESCRIBED = {"host", "versions", "backends", "device", "slots"}


class Workers:
    def __init__(self, database: Database) -> None:
        self._database = database

    def live(self) -> tuple[Worker, ...]:
        with self._database.read() as connection:
            return live_workers(connection)

    def beat(self, worker: Worker, seconds: float) -> None:
        """Say that the worker is alive, and may be taken for dead after `seconds` of silence."""
        fresh = {"seen_at": Now(), "expires_at": Now() + seconds, "draining": worker.draining}
        insert = self._database.insert(workers).values(
            id=worker.id, advert=worker.model_dump_json(include=_DESCRIBED), started_at=Now(), **fresh
        )
        with self._database.write(durable=False) as connection:
            connection.execute(insert.on_conflict_do_update(index_elements=["id"], set_=fresh))

    def expire(self, id: str) -> None:
        """For a worker that is known to be gone, so that nobody waits for its silence."""
        with self._database.write(durable=False) as connection:
            connection.execute(workers.update().where(workers.c.id == id).values(expires_at=0))

    def dead(self, ids: Collection[str], *, trust_silence: bool) -> set[str]:
        """Which of these are known to be gone or, with `trust_silence`, have been silent too long."""
        query = sa.select(workers.c.id).where(workers.c.id.in_(ids))
        if trust_silence:
            return set(ids) - set(self._database.scalars(query.where(workers.c.expires_at > Now())))
        return set(self._database.scalars(query.where(workers.c.expires_at == 0)))


def live_workers(connection: sa.Connection) -> tuple[Worker, ...]:
    running = sa.select(sa.func.count()).where(PENDING, TAKES_SLOT, workflows.c.executor_id == workers.c.id)
    query = sa.select(workers, running.scalar_subquery().label("running")).where(workers.c.expires_at > Now())
    return tuple(
        Worker(
            id=row.id,
            running=row.running,
            draining=row.draining,
            started_at=moment(row.started_at),
            seen_at=moment(row.seen_at),
            **json.loads(row.advert),
        )
        for row in connection.execute(query.order_by(workers.c.started_at, workers.c.id))
    )
