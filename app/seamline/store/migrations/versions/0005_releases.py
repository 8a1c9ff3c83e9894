"""Releases, their aliases, and the project's webhook."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def _columns(kind: Any, names: str, *, null: bool = False) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=null, autoincrement=False) for name in names.split()]


def _keeps(column: str, table: str) -> sa.ForeignKeyConstraint:
    return sa.ForeignKeyConstraint(
        ["project", column],
        [f"{table}.project", f"{table}.id"],
        name=f"fk_releases_{column}",
        deferrable=True,
        initially="DEFERRED",
    )


def upgrade() -> None:
    op.add_column("jobs", sa.Column("baseline_release", sa.Text(), nullable=True))
    op.create_table(
        "release_names",
        *_columns(sa.Text, "project name"),
        *_columns(sa.BigInteger, "last_version"),
        sa.PrimaryKeyConstraint("project", "name", name="pk_release_names"),
    )
    op.create_table(
        "releases",
        *_columns(sa.Text, "project name job_id model_id document provenance"),
        *_columns(sa.Text, "dataset_id calibration_dataset_id idempotency_key", null=True),
        *_columns(sa.BigInteger, "version"),
        *_columns(sa.Double, "created_at"),
        sa.PrimaryKeyConstraint("project", "name", "version", name="pk_releases"),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_releases_jobs"),
        _keeps("model_id", "models"),
        _keeps("dataset_id", "datasets"),
        _keeps("calibration_dataset_id", "datasets"),
        sa.UniqueConstraint("project", "idempotency_key", name="uq_releases_project_idempotency_key"),
    )
    op.create_index("ix_releases_job_id", "releases", ["job_id"])
    op.create_table(
        "aliases",
        *_columns(sa.Text, "project name alias"),
        *_columns(sa.BigInteger, "version"),
        sa.PrimaryKeyConstraint("project", "name", "alias", name="pk_aliases"),
        sa.ForeignKeyConstraint(
            ["project", "name", "version"],
            ["releases.project", "releases.name", "releases.version"],
            name="fk_aliases_releases",
        ),
    )
    op.create_table(
        "alias_moves",
        *_columns(sa.Text, "id project name alias action request_sha256 moved_by"),
        *_columns(sa.Text, "idempotency_key", null=True),
        *_columns(sa.BigInteger, "number"),
        *_columns(sa.BigInteger, "version previous_version rollback_number rollback_version", null=True),
        *_columns(sa.Double, "moved_at"),
        sa.PrimaryKeyConstraint("id", name="pk_alias_moves"),
        sa.UniqueConstraint(
            "project", "name", "alias", "number", name="uq_alias_moves_project_name_alias_number"
        ),
        sa.UniqueConstraint("project", "idempotency_key", name="uq_alias_moves_project_idempotency_key"),
    )
    op.create_table(
        "project_webhooks",
        *_columns(sa.Text, "project url"),
        *_columns(sa.Text, "secret", null=True),
        sa.PrimaryKeyConstraint("project", name="pk_project_webhooks"),
    )
    op.create_table(
        "move_deliveries",
        *_columns(sa.Text, "move_id body url state detail"),
        *_columns(sa.Text, "secret", null=True),
        *_columns(sa.BigInteger, "attempts"),
        sa.PrimaryKeyConstraint("move_id", name="pk_move_deliveries"),
        sa.ForeignKeyConstraint(["move_id"], ["alias_moves.id"], name="fk_move_deliveries_alias_moves"),
    )
    op.create_index("ix_move_deliveries_state", "move_deliveries", ["state"])
