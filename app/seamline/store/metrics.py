"""Figures over the whole cluster. They live in the database, so any API process can serve them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import sqlalchemy as sa

from seamline.store.database import Database, Now
from seamline.store.needs import Needs
from seamline.store.tables import counters, jobs
from seamline.store.workflows import IN_FLIGHT, OF_JOB, workflows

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


@dataclass
class QueueDepth:
    capability: str
    queued: int = 0
    running: int = 0
    longest_wait_seconds: float = 0.0


class Metrics:
    def __init__(self, database: Database) -> None:
        self._database = database

    def counters(self) -> list[Counter]:
        return [Counter(*row) for row in self._database.rows(sa.select(counters))]

    def queues(self) -> list[QueueDepth]:
        """Candidates count in place of their job, since each takes a slot."""
        c, is_open = workflows.c, jobs.c.state.in_(("queued", "running"))
        own = sa.select(
            jobs.c.needs, jobs.c.state == "queued", sa.func.min(jobs.c.created_at), sa.func.count()
        )
        parts = sa.select(
            jobs.c.needs, c.status == "ENQUEUED", sa.func.min(c.created_at) / 1e3, sa.func.count()
        )
        with self._database.read() as connection:
            rows = [
                row
                for row in connection.execute(own.where(is_open).group_by(jobs.c.needs, jobs.c.state))
                if Needs.model_validate_json(row.needs).gpu_models is None
            ]
            parts = parts.where(IN_FLIGHT, c.name == "candidate", OF_JOB, is_open)
            rows += connection.execute(parts.group_by(jobs.c.needs, c.status))
            now = connection.execute(sa.select(Now())).scalar_one()
        found: dict[str, QueueDepth] = {}
        for needs, waits, since, count in rows:
            label = Needs.model_validate_json(needs).label
            depth = found.setdefault(label, QueueDepth(label))
            if waits:
                depth.queued += count
                depth.longest_wait_seconds = max(depth.longest_wait_seconds, now - float(since))
            else:
                depth.running += count
        return list(found.values())

    def add(self, connection: sa.Connection, *additions: Counter) -> None:
        """Call it last in a transaction, and once: these rows are locked after all others, in order."""
        insert = self._database.insert(counters)
        sums = {name: counters.c[name] + insert.excluded[name] for name in ("count", "total")}
        connection.execute(
            insert.on_conflict_do_update(index_elements=["name", "label"], set_=sums),
            [vars(counter) for counter in sorted(additions, key=lambda c: (c.name, c.label))],
        )
