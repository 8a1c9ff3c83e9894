"""Sends stored bytes, with ETag and ranges (RFC 9110)."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import PurePosixPath
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from seamline.api.problems import problem

Opener = Callable[[range], Awaitable[AsyncIterator[bytes]]]

_MEDIA_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".json": "application/json",
    ".md": "text/markdown; charset=utf-8",
    ".xml": "application/xml",
    ".zip": "application/zip",
}
# A report holds users' text. Its inline style and script work, but the sandbox gives it an origin of its
# own, and it can load and send nothing.
_POLICY = (
    "sandbox allow-scripts; default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; "
    "img-src data:; base-uri 'none'; form-action 'none'"
)
_ONE_RANGE = re.compile(r"bytes=\s*([0-9]{0,30})-([0-9]{0,30})\s*", re.IGNORECASE)


async def download(request: Request, name: str, size: int, sha256: str, open_span: Opener) -> Response:
    """The blob is opened before the status is sent, so that an outage is a problem and not a short body."""
    etag = f'"{sha256}"'
    suffix = PurePosixPath(name).suffix
    headers = {
        "Accept-Ranges": "bytes",
        "Cache-Control": "private, no-cache",
        "Content-Disposition": _disposition(name, inline=suffix in (".html", ".json")),
        "Content-Security-Policy": _POLICY,
        "ETag": etag,
    }
    known = {tag.strip().removeprefix("W/") for tag in request.headers.get("if-none-match", "").split(",")}
    if known & {etag, "*"}:
        return Response(status_code=304, headers=headers)

    asked = None
    if request.headers.get("if-range", etag) == etag:
        asked = asked_span(request.headers.get("range", ""), size)
    if asked is not None and not asked:
        detail = f"The range lies outside '{name}', which has {size} bytes."
        return problem(416, "range_not_satisfiable", detail, {"Content-Range": f"bytes */{size}"})
    span = asked or range(size)
    if asked:
        headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
    headers["Content-Length"] = str(len(span))
    status, media_type = 206 if asked else 200, _MEDIA_TYPES.get(suffix, "application/octet-stream")
    if request.method == "HEAD" or not span:
        return Response(None, status, headers, media_type)
    return StreamingResponse(await open_span(span), status, headers, media_type)


def asked_span(header: str, size: int) -> range | None:
    """None means the whole: a malformed header, or one with several ranges, is ignored as the RFC allows."""
    match = _ONE_RANGE.fullmatch(header)
    if match is None or not any(match.groups()):
        return None
    first, last = match.groups()
    if not first:
        return range(max(0, size - int(last)), size)
    if last and int(last) < int(first):
        return None
    return range(min(int(first), size), min(int(last) + 1, size) if last else size)


def _disposition(name: str, *, inline: bool) -> str:
    plain = re.sub(r"[^A-Za-z0-9._-]", "_", name)
    header = f'{"inline" if inline else "attachment"}; filename="{plain}"'
    return header if plain == name else f"{header}; filename*=UTF-8''{quote(name, safe='')}"
