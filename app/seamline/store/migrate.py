"""Bringing the tables up to this release."""

from __future__ import annotations

import fcntl
from pathlib import Path

import sqlalchemy as sa
from dbos import DBOS

from seamline.errors import ConflictError
from seamline.store.database import Database, outages

MIGRATIONS = Path(__file__).with_name("migrations")
OUTDATED = "The database's tables are missing or from an older release. Run `seamline migrate`."


def migrate(database: Database) -> None:
    """Safe to run from many processes at once."""
    is_current = _is_current(database)
    if database.is_sqlite and not is_current:
        _use_wal(database)
    # First, so that wherever our tables are current, those of DBOS are there too.
    with outages():
        DBOS.migrate(database.full_url)
    if is_current:
        return
    # Alembic takes longer to import than all the rest of a start that has nothing to migrate.
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    with database.write() as connection:
        if not database.is_sqlite:
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        database.lock(connection, "migrate")
        config.attributes["connection"] = connection
        command.upgrade(config, "head")


def check_schema(database: Database) -> None:
    if not _is_current(database):
        raise ConflictError(OUTDATED)


def _is_current(database: Database) -> bool:
    """Revisions are numbered. A later one will do: a migration keeps the release before it working."""
    head = max(path.name[:4] for path in (MIGRATIONS / "versions").glob("[0-9]*.py"))
    with database.read() as connection:
        if not sa.inspect(connection).has_table("alembic_version"):
            return False
        return str(connection.scalar(sa.text("SELECT version_num FROM alembic_version")) or "") >= head


def _use_wal(database: Database) -> None:
    """The mode is kept in the file. SQLite fails, rather than waits, when two set it at once."""
    with Path(f"{database.url.database}.lock").open("w") as lock, database.read() as connection:
        fcntl.flock(lock, fcntl.LOCK_EX)
        connection.exec_driver_sql("PRAGMA journal_mode = WAL").close()
