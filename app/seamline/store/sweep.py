"""Removing what has outlived its retention, and never what a job needs."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterable
from pathlib import Path

import sqlalchemy as sa

from seamline.errors import ConflictError, NotFoundError
from seamline.store import tables
from seamline.store.blobs import PREFIX
from seamline.store.database import Now
from seamline.store.history import ACTIVE
from seamline.store.settings import DAY
from seamline.store.store import Store
from seamline.store.tables import blobs, cache_entries, jobs
from seamline.store.workflows import OF_JOB, workflows

_SIGNALS_KEPT = 10_000


def sweep(store: Store) -> None:
    """Safe beside any other work, another sweep included. Each step is a short transaction."""
    settings = store.settings
    store.adjust_reserve()
    [now] = store.database.scalars(sa.select(Now()))
    old = now - settings.retention_days * DAY
    _sweep_jobs_and_sources(store, old)
    _sweep_cache(store, old)
    _sweep_workflows(store, now - DAY)
    newest_signal = sa.select(sa.func.max(tables.signals.c.id)).scalar_subquery()
    for table, expired in (
        (tables.uploads, tables.uploads.c.updated_at < now - settings.upload_retention_seconds),
        (tables.audit, tables.audit.c.at < now - settings.audit_retention_days * DAY),
        (tables.workers, tables.workers.c.seen_at < now - DAY),
        (tables.signals, tables.signals.c.id < newest_signal - _SIGNALS_KEPT),
    ):
        with store.database.write() as connection:
            connection.execute(table.delete().where(expired))
    store.blobs.remove_unused()
    _sweep_objects(store, now - settings.sweep_grace_seconds)
    _remove_older(settings.scratch_dir.iterdir(), now - settings.upload_retention_seconds)


def _sweep_workflows(store: Store, old: float) -> None:
    c = workflows.c
    unsent = (c.name == "webhook") & c.completed_at.is_(None)
    query = sa.select(c.workflow_uuid).where(
        c.created_at < old * 1000, ~unsent, ~sa.exists().where(OF_JOB, ACTIVE)
    )
    while batch := store.database.scalars(query.limit(500)):
        store.workflows.client.delete_workflows(batch)


def _sweep_jobs_and_sources(store: Store, old: float) -> None:
    deliveries = tables.webhook_deliveries.c
    undelivered = sa.exists().where(deliveries.job_id == jobs.c.id, deliveries.state == "pending")
    for owner, table, expired in (
        (store.jobs, jobs, (jobs.c.ended_at < old) & ~undelivered),
        (store.models, tables.models, tables.models.c.used_at < old),
        (store.datasets, tables.datasets, tables.datasets.c.used_at < old),
    ):
        for project, id in store.database.rows(sa.select(table.c.project, table.c.id).where(expired)):
            # Deleting refuses what an unfinished job needs, and what a release keeps.
            with contextlib.suppress(ConflictError, NotFoundError):
                owner.delete(project, id)


def _sweep_cache(store: Store, old: float) -> None:
    c = cache_entries.c
    newer_bytes = sa.func.sum(c.size).over(partition_by=c.project, order_by=(c.used_at.desc(), c.key))
    ranked = sa.select(c.project, c.key, newer_bytes.label("bytes")).subquery()
    excess = sa.select(ranked.c.project, ranked.c.key).where(ranked.c.bytes > store.settings.max_cache_bytes)
    with store.database.write() as connection:
        connection.execute(
            cache_entries.delete().where((c.used_at < old) | sa.tuple_(c.project, c.key).in_(excess))
        )


def _sweep_objects(store: Store, old: float) -> None:
    """What a writer left when it died before its row was committed, or in mid-write."""
    for batch in store.objects.older_than(old, PREFIX):
        known = store.database.rows(sa.select(blobs.c.location).where(blobs.c.location.in_(batch)))
        for location in set(batch) - {row.location for row in known}:
            store.objects.delete(location)
    if store.objects.folder is not None:
        _remove_older(store.objects.folder.glob(f"{PREFIX}/*/*#*"), old)


def _remove_older(paths: Iterable[Path], old: float) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            if path.stat().st_mtime < old:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
