"""The tables. Times are seconds since 1970 on the database's clock; documents are JSON text."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa

metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        "fk": "fk_%(table_name)s_%(referred_table_name)s",
        "uq": "uq_%(table_name)s_%(column_0_N_name)s",
        "ix": "ix_%(table_name)s_%(column_0_N_name)s",
    }
)


class AnyText(sa.TypeDecorator[str]):
    """Takes any Python string: PostgreSQL refuses NUL, and both databases refuse a lone surrogate."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and value.replace("\0", "\ufffd").encode(errors="replace").decode()


def _text(name: str, *extra: Any, key: bool = False, null: bool = False) -> sa.Column[str]:
    return sa.Column(name, AnyText, *extra, primary_key=key, nullable=null)


def _integer(name: str, *, key: bool = False, null: bool = False) -> sa.Column[int]:
    return sa.Column(name, sa.BigInteger, primary_key=key, nullable=null, autoincrement=False)


def _real(name: str, *, null: bool = False) -> sa.Column[Any]:
    return sa.Column(name, sa.Double, nullable=null)


def _serial() -> sa.Column[int]:
    return sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True)


def _job_id(*, key: bool = True) -> sa.Column[str]:
    return _text("job_id", sa.ForeignKey("jobs.id", ondelete="CASCADE"), key=key)


def _holds_blob(column: str = "sha256") -> sa.ForeignKeyConstraint:
    """A blob cannot be removed while such a row names it."""
    return sa.ForeignKeyConstraint(["project", column], ["blobs.project", "blobs.sha256"])


projects = sa.Table(
    "projects",
    metadata,
    _text("project", key=True),
    _integer("stored_bytes"),
)

blobs = sa.Table(
    "blobs",
    metadata,
    _text("project", key=True),
    _text("sha256", key=True),
    _text("location"),
    _integer("size"),
    _real("used_at"),
    sa.Column("damaged", sa.Boolean, nullable=False),
    sa.UniqueConstraint("location"),
)


def _source(name: str, *extra: sa.Column[Any]) -> sa.Table:
    return sa.Table(
        name,
        metadata,
        _text("project", key=True),
        _text("id", key=True),
        _text("name"),
        _integer("size"),
        _text("description"),
        _real("created_at"),
        _real("used_at"),
        *extra,
        _holds_blob("id"),
        sa.Index(None, "project", "created_at", "id"),
    )


models = _source("models", sa.Column("inspection", sa.LargeBinary, nullable=False))
datasets = _source("datasets")

jobs = sa.Table(
    "jobs",
    metadata,
    _text("id", key=True),
    _text("project"),
    _text("state"),
    _text("kind"),
    _text("model_id"),
    _text("model_name"),
    _text("dataset_id", null=True),
    _text("calibration_dataset_id", null=True),
    _text("baseline_id", null=True),
    _text("baseline_release", null=True),
    _text("options"),
    _text("labels"),
    _integer("priority"),
    _text("needs"),
    _text("likeness", null=True),  # A claim's `request_key`.
    _text("result_key", null=True),
    _text("reused_from", null=True),
    _text("stage", null=True),
    _real("progress"),
    _text("message"),
    _text("waiting_for", null=True),
    _real("waiting_since", null=True),
    _text("worker_id", null=True),
    _integer("attempts"),
    _integer("events"),
    _text("error_code", null=True),
    _text("error_detail", null=True),
    _text("error_example", null=True),
    _text("summary", null=True),
    _text("submitted_by"),
    _real("created_at"),
    _real("started_at", null=True),
    _real("ended_at", null=True),
    sa.Index(None, "project", "id"),
    sa.Index(None, "state", "project", "id"),
    sa.Index(None, "project", "kind", "id"),
    sa.Index(None, "project", "model_id", "id"),
    sa.Index(None, "project", "dataset_id", "id"),
    sa.Index(None, "result_key", "id"),
    sa.Index(None, "ended_at"),
)

job_labels = sa.Table(
    "job_labels",
    metadata,
    _job_id(),
    _text("name", key=True),
    _text("project"),
    _text("value"),
    sa.Index(None, "project", "name", "value", "job_id"),
)

job_events = sa.Table(
    "job_events",
    metadata,
    _job_id(),
    _integer("id", key=True),
    _text("project"),
    _text("type"),
    _real("at"),
    _text("state"),
    _text("stage", null=True),
    _real("progress"),
    _text("message"),
)

artifacts = sa.Table(
    "artifacts",
    metadata,
    _job_id(),
    _text("name", key=True),
    _text("project"),
    _text("sha256"),
    _integer("size"),
    _holds_blob(),
    sa.Index(None, "project", "sha256"),
)

# Blobs that a job needs until it ends.
job_blobs = sa.Table(
    "job_blobs",
    metadata,
    _job_id(),
    _text("sha256", key=True),
    _text("project"),
    _holds_blob(),
    sa.Index(None, "project", "sha256"),
)

cache_entries = sa.Table(
    "cache_entries",
    metadata,
    _text("project", key=True),
    _text("key", key=True),
    _text("sha256"),
    _integer("size"),
    _real("used_at"),
    # Of the job that made the entry.
    _text("model_id", null=True),
    _text("dataset_id", null=True),
    _text("calibration_dataset_id", null=True),
    _holds_blob(),
    sa.Index(None, "project", "sha256"),
)

idempotency_keys = sa.Table(
    "idempotency_keys",
    metadata,
    _text("project", key=True),
    _text("key", key=True),
    _text("request_sha256"),
    _job_id(key=False),
    sa.Index(None, "job_id"),
)

webhook_deliveries = sa.Table(
    "webhook_deliveries",
    metadata,
    _job_id(),
    _text("project"),
    _text("url"),
    _text("secret", null=True),
    _text("state"),
    _integer("attempts"),
    _text("detail"),
    sa.Index(None, "state"),
)

workers = sa.Table(
    "workers",
    metadata,
    _text("id", key=True),
    _text("advert"),  # The worker's description, as JSON.
    sa.Column("draining", sa.Boolean, nullable=False),
    _real("started_at"),
    _real("expires_at"),
    _real("seen_at"),
)

# Totals over all workers, for the API's metrics.
counters = sa.Table(
    "counters",
    metadata,
    _text("name", key=True),
    _text("label", key=True),
    _integer("count"),
    _real("total"),
)

# SQLite's stand-in for NOTIFY.
signals = sa.Table("signals", metadata, _serial(), _text("topic"), sqlite_autoincrement=True)

api_keys = sa.Table(
    "api_keys",
    metadata,
    _text("id", key=True),
    _text("project"),
    _text("role"),
    _text("name"),
    _text("secret_sha256"),
    _real("created_at"),
    _real("expires_at", null=True),
    _real("revoked_at", null=True),
    sa.UniqueConstraint("secret_sha256"),
)

# Made on first use, and shared by all API processes.
signing_secrets = sa.Table("signing_secrets", metadata, _text("purpose", key=True), _text("secret"))

audit = sa.Table(
    "audit",
    metadata,
    _serial(),
    _text("project"),
    _real("at"),
    _text("actor"),
    _text("action"),
    _text("target"),
    _text("request_id"),
    sa.Index(None, "project", "id"),
    sa.Index(None, "at"),
)

uploads = sa.Table(
    "uploads",
    metadata,
    _text("id", key=True),
    _text("project"),
    _text("kind"),
    _text("name"),
    _integer("size"),
    _text("sha256", null=True),
    _integer("received"),
    _real("created_at"),
    _real("updated_at"),
    sa.Index(None, "project", "sha256"),
)

upload_parts = sa.Table(
    "upload_parts",
    metadata,
    _text("upload_id", sa.ForeignKey("uploads.id", ondelete="CASCADE"), key=True),
    _integer("offset", key=True),
    _text("project"),
    _text("sha256"),
    _integer("size"),
    _holds_blob(),
    sa.Index(None, "project", "sha256"),
)

# A row outlives its name's last release, so that no number is given twice.
release_names = sa.Table(
    "release_names", metadata, _text("project", key=True), _text("name", key=True), _integer("last_version")
)


def _keeps(column: str, table: str) -> sa.ForeignKeyConstraint:
    """Checked at the commit, so that a deletion can first say which release is in its way."""
    return sa.ForeignKeyConstraint(
        ["project", column],
        [f"{table}.project", f"{table}.id"],
        name=f"fk_releases_{column}",
        deferrable=True,
        initially="DEFERRED",
    )


# A release keeps its job, whose artifacts are its own, and the files that the job read.
releases = sa.Table(
    "releases",
    metadata,
    _text("project", key=True),
    _text("name", key=True),
    _integer("version", key=True),
    _text("job_id", sa.ForeignKey("jobs.id")),
    _text("model_id"),
    _text("dataset_id", null=True),
    _text("calibration_dataset_id", null=True),
    _text("idempotency_key", null=True),
    _text("document"),
    _text("provenance"),
    _real("created_at"),
    _keeps("model_id", "models"),
    _keeps("dataset_id", "datasets"),
    _keeps("calibration_dataset_id", "datasets"),
    sa.UniqueConstraint("project", "idempotency_key"),
    sa.Index(None, "job_id"),
)

aliases = sa.Table(
    "aliases",
    metadata,
    _text("project", key=True),
    _text("name", key=True),
    _text("alias", key=True),
    _integer("version"),
    sa.ForeignKeyConstraint(
        ["project", "name", "version"], ["releases.project", "releases.name", "releases.version"]
    ),
)

alias_moves = sa.Table(
    "alias_moves",
    metadata,
    _text("id", key=True),
    _text("project"),
    _text("name"),
    _text("alias"),
    _integer("number"),
    _text("action"),
    _integer("version", null=True),
    _integer("previous_version", null=True),
    # The move that a rollback of this one restores, and its version.
    _integer("rollback_number", null=True),
    _integer("rollback_version", null=True),
    _text("idempotency_key", null=True),
    _text("request_sha256"),
    _text("moved_by"),
    _real("moved_at"),
    sa.UniqueConstraint("project", "name", "alias", "number"),
    sa.UniqueConstraint("project", "idempotency_key"),
)

project_webhooks = sa.Table(
    "project_webhooks", metadata, _text("project", key=True), _text("url"), _text("secret", null=True)
)

move_deliveries = sa.Table(
    "move_deliveries",
    metadata,
    _text("move_id", sa.ForeignKey("alias_moves.id"), key=True),
    _text("body"),
    _text("url"),
    _text("secret", null=True),
    _text("state"),
    _integer("attempts"),
    _text("detail"),
    sa.Index(None, "state"),
)
