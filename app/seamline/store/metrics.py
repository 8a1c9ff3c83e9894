"""Figures over the whole cluster. They live in the database, so any API process can serve them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import sqlalchemy as sa

from seamline.store.database import Database, Now
from seamline.store.needs import Needs
from seamline.store.tables import counters, jobs

Name = Literal[
    "jobs_ended", "failures", "wait_seconds", "stage_seconds", "cache_hits", "cache_misses", "takeovers"
]
"""Labelled, in this order, by state, error code, capability, stage, cache (twice), and nothing."""


@dataclass(frozen=True)
class Counter:
    name: Name
    label: str
    count: int = 1
    total: float = 0.0
    """Of the seconds, where the name says so."""


@dataclass(frozen=True)
class QueueDepth:
    capability: str
    queued: int
    running: int
    longest_wait_seconds: float


class Metrics:
    def __init__(self, database: Database) -> None:
        self._database = database

    def counters(self) -> list[Counter]:
        return [Counter(*row) for row in self._database.rows(sa.select(counters))]

    def queues(self) -> list[QueueDepth]:
        query = sa.select(jobs.c.needs, jobs.c.state, sa.func.count(), Now() - sa.func.min(jobs.c.created_at))
        query = query.where(jobs.c.state.in_(("queued", "running"))).group_by(jobs.c.needs, jobs.c.state)
        found: dict[str, QueueDepth] = {}
        with self._database.read() as connection:
            for needs, state, count, age in connection.execute(query):
                label = Needs.model_validate_json(needs).label
                old = found.get(label, QueueDepth(label, 0, 0, 0.0))
                found[label] = (
                    QueueDepth(label, old.queued + count, old.running, max(age, old.longest_wait_seconds))
                    if state == "queued"
                    else QueueDepth(label, old.queued, old.running + count, old.longest_wait_seconds)
                )
        return list(found.values())

    def add(self, connection: sa.Connection, *additions: Counter) -> None:
        """Call it last in a transaction, and once: these rows are locked after all others, in order."""
        insert = self._database.insert(counters)
        sums = {name: counters.c[name] + insert.excluded[name] for name in ("count", "total")}
        connection.execute(
            insert.on_conflict_do_update(index_elements=["name", "label"], set_=sums),
            [vars(counter) for counter in sorted(additions, key=lambda c: (c.name, c.label))],
        )
