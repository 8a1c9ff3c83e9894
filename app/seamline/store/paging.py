"""What the listings share: a page of rows, and the cursor that leads to the next."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import sqlalchemy as sa

from seamline.errors import InputError
from seamline.store.database import Database


def read_page(
    database: Database,
    query: sa.Select[*tuple[Any, ...]],
    limit: int,
    cursor_of: Callable[[sa.Row[Any]], str],
) -> tuple[Sequence[sa.Row[Any]], str | None]:
    """The first rows of an ordered query and, if more follow, the cursor of the last of them."""
    rows = database.rows(query.limit(limit + 1))
    return rows[:limit], cursor_of(rows[limit - 1]) if len(rows) > limit else None


def number_in(cursor: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", cursor):
        raise bad_cursor()
    return int(cursor)


def bad_cursor() -> InputError:
    return InputError("The cursor is not one of ours. Pass a page's next_cursor unchanged.")
