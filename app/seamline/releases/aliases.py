"""Moving aliases, and the history of their moves."""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from typing import Any, Literal

import sqlalchemy as sa

from seamline.errors import ConflictError, NotFoundError, PreconditionError
from seamline.pipeline.source import digest
from seamline.releases.change import Origin, changing
from seamline.releases.webhook import announce
from seamline.schema.job import Delivery, Page
from seamline.schema.release import AliasMove
from seamline.store import Store
from seamline.store.database import moment
from seamline.store.paging import number_in, read_page
from seamline.store.released import find_release, latest_version
from seamline.store.signals import WORK
from seamline.store.tables import alias_moves, aliases, audit, move_deliveries
from seamline.store.webhooks import MOVE_PREFIX

MOST_ALIASES = 100

Action = Literal["move", "rollback", "delete"]

_MOVES = sa.select(alias_moves, *(move_deliveries.c[name] for name in Delivery.model_fields)).outerjoin(
    move_deliveries
)


@dataclass(frozen=True)
class Condition:
    """What a change expects of the alias."""

    exists: bool | None = None
    versions: tuple[int, ...] | None = None
    """It points to one of these."""

    def holds(self, version: int | None) -> bool:
        return self.exists in (None, version is not None) and (
            self.versions is None or version in self.versions
        )


@dataclass(frozen=True)
class Outcome:
    move: AliasMove
    is_new: bool = False
    is_replay: bool = False
    """An idempotency key named an earlier move."""


@dataclass(frozen=True)
class Aliases:
    """An alias's version is that of its latest move. The table `aliases` repeats it, to keep that version."""

    _store: Store

    def move(self, origin: Origin, name: str, alias: str, version: int, condition: Condition) -> Outcome:
        """Pointing an alias to the version that it has is no move."""
        return self._change(origin, name, alias, "move", version, condition)

    def roll_back(self, origin: Origin, name: str, alias: str, condition: Condition) -> Outcome:
        """Undo the latest move that is not undone yet, so that each rollback goes further back."""
        return self._change(origin, name, alias, "rollback", None, condition)

    def delete(self, origin: Origin, name: str, alias: str, condition: Condition) -> Outcome:
        return self._change(origin, name, alias, "delete", None, condition)

    def get(self, project: str, name: str, alias: str) -> AliasMove:
        with self._store.database.read() as connection:
            latest = _latest(connection, project, name, alias)
            if latest is None or latest.version is None:
                raise _missing(connection, project, name, alias)
        return _read(latest)

    def list(self, project: str, name: str) -> tuple[AliasMove, ...]:
        """The latest move of each, in alphabetical order."""
        c = alias_moves.c
        named = (c.project == project) & (c.name == name)
        latest = sa.select(c.alias, sa.func.max(c.number)).where(named).group_by(c.alias).correlate(None)
        query = _MOVES.where(named, sa.tuple_(c.alias, c.number).in_(latest), c.version.is_not(None))
        with self._store.database.read() as connection:
            latest_version(connection, project, name)
            return tuple(map(_read, connection.execute(query.order_by(c.alias))))

    def history(
        self, project: str, name: str, alias: str, *, limit: int = 50, cursor: str | None = None
    ) -> Page[AliasMove]:
        """Newest first. It outlives the alias."""
        query, database = _moves_of(project, name, alias), self._store.database
        if cursor:
            query = query.where(alias_moves.c.number < number_in(cursor))
        rows, next_cursor = read_page(database, query, limit, lambda row: str(row.number))
        if not rows and not cursor:
            with database.read() as connection:
                raise _missing(connection, project, name, alias)
        return Page[AliasMove](items=tuple(map(_read, rows)), next_cursor=next_cursor)

    def _change(
        self, origin: Origin, name: str, alias: str, action: Action, version: int | None, condition: Condition
    ) -> Outcome:
        """The move, its audit entry and its webhook's message are committed together."""
        project, request_sha256 = origin.project, digest(name, alias, action, version)
        with changing(self._store, project) as (connection, now):
            if earlier := _earlier(connection, origin, request_sha256):
                return Outcome(_read(earlier), is_replay=True)
            latest = _latest(connection, project, name, alias)
            current = latest.version if latest else None
            if version is not None:
                find_release(connection, project, name, str(version))
            elif latest is None or (action == "delete" and current is None):
                raise _missing(connection, project, name, alias)
            if not condition.holds(current):
                raise _unexpected(name, alias, latest)
            if latest and action == "move" and version == current:
                return Outcome(_read(latest))

            way_back = (latest.number, current) if latest and current else (None, None)
            if latest and action == "rollback":
                restored = _restored(connection, latest)
                version, way_back = restored.version, (restored.rollback_number, restored.rollback_version)
            _point(connection, project, name, alias, version)
            row = {
                "id": f"{MOVE_PREFIX}{secrets.token_hex(12)}",
                "project": project,
                "name": name,
                "alias": alias,
                "number": latest.number + 1 if latest else 1,
                "action": action,
                "version": version,
                "previous_version": current,
                "rollback_number": way_back[0],
                "rollback_version": way_back[1],
                "idempotency_key": origin.idempotency_key,
                "request_sha256": request_sha256,
                "moved_by": origin.actor,
                "moved_at": now,
            }
            connection.execute(alias_moves.insert(), row)
            move = AliasMove.model_validate(row | {"moved_at": moment(now)})
            entry = {"project": project, "actor": origin.actor, "request_id": origin.request_id, "at": now}
            connection.execute(audit.insert(), entry | audit_entry(move))
            if delivery := announce(connection, project, str(row["id"]), move):
                self._store.signals.send(connection, WORK)
        return Outcome(move.model_copy(update={"webhook": delivery}), is_new=True)


def audit_entry(move: AliasMove) -> dict[str, str]:
    change = f"{move.previous_version or 'none'} -> {move.version or 'none'}"
    return {"action": f"alias.{move.action}", "target": f"{move.name}@{move.alias}: {change}"}


def _moves_of(project: str, name: str, alias: str) -> sa.Select[Any]:
    c = alias_moves.c
    return _MOVES.where(c.project == project, c.name == name, c.alias == alias).order_by(c.number.desc())


def _latest(connection: sa.Connection, project: str, name: str, alias: str) -> sa.Row[Any] | None:
    return connection.execute(_moves_of(project, name, alias).limit(1)).first()


def _earlier(connection: sa.Connection, origin: Origin, request_sha256: str) -> sa.Row[Any] | None:
    if origin.idempotency_key is None:
        return None
    c = alias_moves.c
    query = _MOVES.where(c.project == origin.project, c.idempotency_key == origin.idempotency_key)
    row = connection.execute(query).first()
    if row is not None and row.request_sha256 != request_sha256:
        raise ConflictError(
            f"This Idempotency-Key was used for a different request (a move of {row.name}@{row.alias}). "
            "Use a new one."
        )
    return row


def _restored(connection: sa.Connection, latest: sa.Row[Any]) -> sa.Row[Any]:
    subject = f"{latest.name}@{latest.alias}"
    if latest.rollback_number is None:
        raise ConflictError(
            f"{subject} has no earlier version to roll back to. Point it to the version that you want."
        )
    try:
        find_release(connection, latest.project, latest.name, str(latest.rollback_version))
    except NotFoundError:
        raise ConflictError(
            f"{subject} would roll back to version {latest.rollback_version}, which was deleted. "
            "Point it to the version that you want."
        ) from None
    moves = _moves_of(latest.project, latest.name, latest.alias)
    return connection.execute(moves.where(alias_moves.c.number == latest.rollback_number)).one()


def _point(connection: sa.Connection, project: str, name: str, alias: str, version: int | None) -> None:
    named = (aliases.c.project == project) & (aliases.c.name == name)
    connection.execute(aliases.delete().where(named, aliases.c.alias == alias))
    if version is None:
        return
    if connection.execute(sa.select(sa.func.count()).where(named)).scalar_one() >= MOST_ALIASES:
        raise ConflictError(f"'{name}' has {MOST_ALIASES} aliases, which is the limit. Delete one first.")
    connection.execute(aliases.insert().values(project=project, name=name, alias=alias, version=version))


def _missing(connection: sa.Connection, project: str, name: str, alias: str) -> NotFoundError:
    try:
        find_release(connection, project, name, alias)
    except NotFoundError as error:
        return error
    return NotFoundError(f"'{name}' had no alias '{alias}' a moment ago.")


def _unexpected(name: str, alias: str, latest: sa.Row[Any] | None) -> PreconditionError:
    state = "does not exist"
    if latest and latest.version:
        when = f"{moment(latest.moved_at):%Y-%m-%d %H:%M:%S} UTC"
        state = f"points to version {latest.version}, where {latest.moved_by} moved it at {when}"
    return PreconditionError(
        f"{name}@{alias} is not as you expected, and was left alone: it {state}. Look again and decide."
    )


def _read(row: sa.Row[Any]) -> AliasMove:
    webhook = Delivery(**row._asdict()) if row.url else None
    return AliasMove.model_validate(row._asdict() | {"moved_at": moment(row.moved_at), "webhook": webhook})
