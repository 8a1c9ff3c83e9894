"""API keys, and the secrets that the service signs with."""

from __future__ import annotations

import hashlib
import re
import secrets
from typing import Any

import sqlalchemy as sa

from seamline.errors import InputError, NotFoundError
from seamline.schema.access import PROJECT_PATTERN, Key, Role
from seamline.store.database import Database, Now, moment
from seamline.store.tables import api_keys, signing_secrets

PREFIX = "slk_"

_STATE = sa.case(
    (api_keys.c.revoked_at.is_not(None), "revoked"),
    (api_keys.c.expires_at <= Now(), "expired"),
    else_="active",
).label("state")
_ALL = sa.select(api_keys, _STATE)
_BY_HASH = _ALL.where(api_keys.c.secret_sha256 == sa.bindparam("hash"))
_ANY = sa.select(api_keys.c.id).limit(1)


class Keys:
    """Only a secret's hash is kept. A plain one will do, since a secret is 256 random bits."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def create(
        self, project: str, role: Role, *, name: str = "", seconds: float | None = None
    ) -> tuple[Key, str]:
        """The key, and its secret, which cannot be had again."""
        if not re.fullmatch(PROJECT_PATTERN, project):
            raise InputError(
                f"'{project}' is no project name. Use up to 63 small letters, digits, '-' and '_', "
                "beginning with a letter or digit."
            )
        id, secret = f"key_{secrets.token_hex(6)}", PREFIX + secrets.token_hex(32)
        row = {"id": id, "project": project, "role": role, "name": name, "secret_sha256": _hash(secret)}
        expires_at = None if seconds is None else Now() + seconds
        with self._database.write() as connection:
            connection.execute(api_keys.insert().values(created_at=Now(), expires_at=expires_at, **row))
            return _read(connection.execute(_ALL.where(api_keys.c.id == id)).one()), secret

    def find(self, secret: str) -> Key | None:
        row = self._database.first(_BY_HASH, hash=_hash(secret))
        return None if row is None else _read(row)

    def list(self, project: str | None = None) -> tuple[Key, ...]:
        query = _ALL if project is None else _ALL.where(api_keys.c.project == project)
        return tuple(map(_read, self._database.rows(query.order_by(api_keys.c.created_at))))

    def revoke(self, id_or_secret: str) -> Key:
        """Whoever finds a leaked secret need not know its id."""
        which = (api_keys.c.id == id_or_secret) | (api_keys.c.secret_sha256 == _hash(id_or_secret))
        first_time = sa.func.coalesce(api_keys.c.revoked_at, Now())
        with self._database.write() as connection:
            connection.execute(api_keys.update().where(which).values(revoked_at=first_time))
            row = connection.execute(_ALL.where(which)).first()
        if row is None:
            raise NotFoundError("There is no such key. `seamline keys list` shows their ids.")
        return _read(row)

    def ever_made(self) -> bool:
        """Revoked keys count, so that revoking the last one does not open the service."""
        return self._database.first(_ANY) is not None

    def signing_secret(self, purpose: str) -> str:
        insert = self._database.insert(signing_secrets).values(purpose=purpose, secret=secrets.token_hex(32))
        query = sa.select(signing_secrets.c.secret).where(signing_secrets.c.purpose == purpose)
        with self._database.write() as connection:
            connection.execute(insert.on_conflict_do_nothing())
            return str(connection.execute(query).scalar_one())


def _hash(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _read(row: sa.Row[Any]) -> Key:
    times = {"created_at": moment(row.created_at), "expires_at": row.expires_at and moment(row.expires_at)}
    return Key.model_validate(row._asdict() | times)
