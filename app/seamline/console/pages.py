"""Serves the console. Its files hold no data: the pages get all of it from the API, with the user's key."""

from __future__ import annotations

from html import escape
from importlib.resources import files
from pathlib import PurePath
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Trusted Types make the browser refuse any string as markup, so a model's names can only be text.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "frame-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
# It is served at /v1/links/TOKEN, and a portal may show it in a frame.
_DEAD_LINK = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Seamline</title>
<link rel="icon" href="../../console/icon.svg">
<link rel="stylesheet" href="../../console/theme.css">
<main class="lead">
<h1>This link does not open</h1>
<p>{detail}</p>
<p><a href="../../#/{place}" target="_top">{invitation}</a></p>
</main>
</html>
"""


def is_navigation(request: Request) -> bool:
    """Whether a browser will show the answer. Some HTTP libraries ask for text/html too, but not for this."""
    return "application/xhtml+xml" in request.headers.get("accept", "")


def dead_link(status: int, detail: str, job_id: str | None) -> Response:
    place, invitation = (f"jobs/{quote(job_id)}", "Go to its job") if job_id else ("jobs", "Go to the jobs")
    page = _DEAD_LINK.format(detail=escape(detail), place=place, invitation=invitation)
    policy = "default-src 'none'; style-src 'self'; img-src 'self'; base-uri 'none'"
    return HTMLResponse(page, status, {"Content-Security-Policy": policy})


def mount(app: Starlette) -> None:
    sources = (
        *(files("seamline.console") / "static").iterdir(),
        files("seamline.report") / "templates/theme.css",
    )
    assets = {
        source.name: source.read_bytes() for source in sources if PurePath(source.name).suffix in _MEDIA_TYPES
    }

    async def serve(request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if name not in assets:
            raise HTTPException(404)
        headers = {"Content-Security-Policy": _POLICY}
        return Response(assets[name], headers=headers, media_type=_MEDIA_TYPES[PurePath(name).suffix])

    for path in ("/", "/console/{name}"):
        app.add_route(path, serve, include_in_schema=False)
