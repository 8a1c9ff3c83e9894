"""Serves the console. Its files hold no data: the pages get all of it from the API, with the user's key."""

from __future__ import annotations

from importlib.resources import files
from pathlib import PurePath

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Trusted Types make the browser refuse any string as markup, so a model's names can only be text.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)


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
