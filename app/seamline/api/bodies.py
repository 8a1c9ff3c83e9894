"""Reading a JSON body in a time and memory that its sender cannot stretch.

The limits are the API's and not the schema's, so they do not touch options that are stored or used locally.
"""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from fastapi.exceptions import RequestValidationError
from pydantic_core import from_json
from starlette.requests import Request

from seamline.errors import InputError, LimitError

MAX_LIST_ITEMS = 50_000
MAX_MAP_KEYS = 10_000
MAX_KEYS = 25_000
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_TEXT_BYTES = 32_768

Path = tuple[str | int, ...]

_CHUNK = 2**18
# Blanks and punctuation, then the start of a key or a value, or the end. It always matches where the last
# match ended, so no byte is read twice.
_TOKEN = re.compile(
    rb'[\s,:\]}]*+("(?:[^"\\]++|\\.){0,%d}+"?|[\[{]|[^\s",:\[\]{}]*+)' % MAX_TEXT_BYTES, re.DOTALL
)


async def receive(request: Request, limit: int) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise LimitError(f"The body is over {limit:,} bytes (SEAMLINE_MAX_JSON_BYTES).")
    return body


def parse(body: bytearray) -> dict[str, Any]:
    """An object within the limits, from JSON with a BOM or in UTF-16 too. Empties `body`."""
    try:
        # In pieces, since one wide character would make a whole text take four bytes for each.
        pieces = codecs.iterdecode(_drain(body), json.detect_encoding(body))
        data = b"".join(piece.encode() for piece in pieces)
        end, excess = _allowed_part(data)
        document = from_json(data[:end], allow_inf_nan=False, allow_partial=excess is not None)
    except ValueError as error:
        raise InputError(f"The body is not JSON: {error}.") from None
    if not isinstance(document, dict):
        raise InputError("The body must be a JSON object.")
    # The entry of a map is the dearest thing to validate, since it becomes a model.
    if _checked_keys(document, ()) > MAX_KEYS:
        excess = f"the body has more than {MAX_KEYS:,} keys in all, which is the limit"
    if excess is not None:
        raise _refusal((), excess)
    return document


def _drain(body: bytearray) -> Iterator[bytes]:
    while body:
        yield bytes(body[:_CHUNK])
        del body[:_CHUNK]


def _allowed_part(data: bytes) -> tuple[int, str | None]:
    """Where a limit is passed, and which. Parsed, two bytes can take sixty, so the rest stays unread."""
    for count, token in enumerate(_TOKEN.finditer(data), 1):
        start, end = token.span(1)
        if count > MAX_VALUES and start < end:
            return start, f"the body has more than {MAX_VALUES:,} keys and values in all, which is the limit"
        if end - start > MAX_TEXT_BYTES:
            text = data[start : start + 40].decode(errors="ignore")
            return start, f"the text {text}... has more than {MAX_TEXT_BYTES:,} bytes, which is the limit"
    return len(data), None


def _checked_keys(value: dict[str, Any] | list[Any], path: Path) -> int:
    """How many keys it holds at any depth, once each list and map in it is within its own limit."""
    if len(path) >= MAX_DEPTH:
        raise _refusal(path[:1], f"lists and maps are nested more than {MAX_DEPTH} deep, which is the limit")
    limit, noun = (MAX_MAP_KEYS, "keys") if isinstance(value, dict) else (MAX_LIST_ITEMS, "items")
    if len(value) > limit:
        raise _refusal(
            path, f"{'it' if path else 'the body'} has more than {limit:,} {noun}, which is the limit"
        )
    keys = len(value) if isinstance(value, dict) else 0
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if item and isinstance(item, dict | list):
            keys += _checked_keys(item, (*path, key))
    return keys


def _refusal(path: Path, message: str) -> RequestValidationError:
    return RequestValidationError([{"loc": ("body", *path), "msg": message}])
