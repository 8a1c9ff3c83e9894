"""Transactions on SQLite or PostgreSQL, and the few things that differ between them."""

from __future__ import annotations

import contextlib
import sqlite3
import threading
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.functions import FunctionElement

from seamline.errors import DiskFullError, InputError, SeamlineError, UnavailableError
from seamline.store.settings import ServiceSettings

_POSTGRES_DISK_FULL = "53100"


class Now(FunctionElement[float]):
    """Seconds since 1970 on the database's clock, the only one that all machines share."""

    type = sa.Double()
    inherit_cache = True


@compiles(Now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


@compiles(Now, "postgresql")
def _postgres_now(*_: Any, **__: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds, 3), UTC)


class Database:
    def __init__(self, settings: ServiceSettings) -> None:
        self.url = _url(settings)
        self.full_url = self.url.render_as_string(hide_password=False)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self.engine = _sqlite_engine(self.url) if self.is_sqlite else _postgres_engine(self.url, settings)
        # What DBOS writes on a worker is not flushed either: see `write`.
        unflushed = [(lambda connection, _: connection.execute("PRAGMA synchronous = NORMAL"), "connect")]
        self.worker_engine_options = {"pool_events": unflushed} if self.is_sqlite else {}
        # SQLite has writers sleep and try again. Within a process, a lock passes the turn on at once.
        self._turn_to_write = threading.RLock() if self.is_sqlite else contextlib.nullcontext()

    @contextlib.contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """A connection on which each statement sees the latest commit."""
        with outages(), self.engine.connect() as connection:
            yield connection

    @contextlib.contextmanager
    def write(self, *, durable: bool = True) -> Iterator[sa.Connection]:
        """One transaction. On SQLite it is the only writer; on PostgreSQL, lock the rows that you test.

        Unless `durable`, a power cut may undo it on SQLite, with all that came after. That suits what a
        worker would simply do again, and spares it a flush that queues behind the job's own gigabytes.
        """
        with self._turn_to_write, outages(), self.engine.begin() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self.is_sqlite else "BEGIN")
            yield connection

    def rows(self, query: sa.Executable, **parameters: Any) -> list[Any]:
        with self.read() as connection:
            return list(connection.execute(query, parameters))

    def first(self, query: sa.Executable, **parameters: Any) -> sa.Row[Any] | None:
        return next(iter(self.rows(query, **parameters)), None)

    def scalars(self, query: sa.Executable) -> list[Any]:
        return [row[0] for row in self.rows(query)]

    def insert(self, table: sa.Table) -> postgresql.Insert | sqlite.Insert:
        """An INSERT that has `on_conflict_do_nothing` and `on_conflict_do_update`."""
        return sqlite.insert(table) if self.is_sqlite else postgresql.insert(table)

    def lock(self, connection: sa.Connection, name: str) -> None:
        """Be the only transaction that holds `name`."""
        if not self.is_sqlite:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(zlib.crc32(name.encode()))))

    def check(self) -> None:
        with self.read() as connection:
            connection.execute(sa.select(1))

    def close(self) -> None:
        self.engine.dispose()


def _url(settings: ServiceSettings) -> sa.URL:
    if settings.database_url is None:
        return sa.URL.create("sqlite", database=str(settings.data_dir.absolute() / "seamline.db"))
    with contextlib.suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(settings.database_url.get_secret_value())
        if url.get_backend_name() in ("postgres", "postgresql"):
            return url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
            return url
    raise InputError(
        "SEAMLINE_DATABASE_URL must look like postgresql://user:password@host/database or sqlite:///file."
    )


def _sqlite_engine(url: sa.URL) -> sa.Engine:
    engine = sa.create_engine(
        url, pool_size=16, max_overflow=-1, connect_args={"timeout": 30, "isolation_level": None}
    )

    @sa.event.listens_for(engine, "connect")
    def prepare(connection: sqlite3.Connection, _: Any) -> None:
        connection.execute("PRAGMA foreign_keys = ON")

    return engine.execution_options(schema_translate_map={"dbos": None})


def _postgres_engine(url: sa.URL, settings: ServiceSettings) -> sa.Engine:
    engine = sa.create_engine(
        url,
        pool_size=settings.database_connections,
        max_overflow=0,
        pool_pre_ping=True,
        pool_use_lifo=True,
        connect_args={"autocommit": True, "connect_timeout": 5, "tcp_user_timeout": 10_000},
    )
    # A process that freezes in mid-transaction must lose its locks before others are taken for dead.
    milliseconds = int(settings.worker_timeout_seconds * 1000 / 3)

    @sa.event.listens_for(engine, "connect")
    def prepare(connection: Any, _: Any) -> None:
        connection.execute(f"SET idle_in_transaction_session_timeout = {milliseconds}")

    return engine


@contextlib.contextmanager
def outages() -> Iterator[None]:
    """Turn the driver's errors that are no fault of the statement into ours."""
    try:
        yield
    except sa.exc.TimeoutError as error:
        raise UnavailableError("The database is too busy. Try again shortly.") from error
    except sa.exc.DBAPIError as error:
        if error.connection_invalidated or isinstance(error, sa.exc.OperationalError):
            raise _outage(error.orig) from error
        raise


def _outage(cause: BaseException | None) -> SeamlineError:
    if (
        getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        or getattr(cause, "sqlstate", None) == _POSTGRES_DISK_FULL
    ):
        return DiskFullError("The database's disk is full. Free some space and try again.")
    return UnavailableError("The database does not answer. Try again shortly.")
