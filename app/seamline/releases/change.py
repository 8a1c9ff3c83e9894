"""The transaction in which a project's releases change."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import sqlalchemy as sa

from seamline.errors import InputError
from seamline.pipeline.source import digest
from seamline.store import Store
from seamline.store.database import Now

_MAX_KEY_LENGTH = 255


@dataclass(frozen=True)
class Origin:
    """The request that asks for a change."""

    project: str
    actor: str
    request_id: str = ""
    idempotency_key: str | None = None

    def __post_init__(self) -> None:
        if self.idempotency_key is not None and not 0 < len(self.idempotency_key) <= _MAX_KEY_LENGTH:
            raise InputError(f"An Idempotency-Key has 1 to {_MAX_KEY_LENGTH} characters. Use a UUID.")


@contextlib.contextmanager
def changing(store: Store, project: str) -> Iterator[tuple[sa.Connection, float]]:
    """With the time. A project's changes take turns, so what one has read holds until it commits."""
    with store.database.write() as connection:
        store.database.lock(connection, f"releases {digest(project)}")
        yield connection, connection.execute(sa.select(Now())).scalar_one()
