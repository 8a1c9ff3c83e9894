"""The application: its routes, and the layers around them."""

from __future__ import annotations

import functools
from typing import Any

from fastapi import FastAPI
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from seamline.api import openapi, problems
from seamline.api.middleware import Guard, Tracing
from seamline.api.routes import aliases, artifacts, jobs, releases, sources, system, uploads
from seamline.api.service import Service
from seamline.console import pages

_ROUTERS = (
    sources.models,
    sources.datasets,
    uploads.router,
    jobs.router,
    artifacts.router,
    # Before the releases' routes, which would take 'aliases' for an alias.
    aliases.router,
    aliases.webhook,
    releases.router,
    system.router,
)
_EXPOSED = (
    "Accept-Ranges",
    "Content-Disposition",
    "Content-Location",
    "Content-Range",
    "ETag",
    "Idempotent-Replayed",
    "Location",
    "Retry-After",
    "X-Request-ID",
)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return self._document

    @functools.cached_property
    def _document(self) -> dict[str, Any]:
        document = super().openapi()
        openapi.complete(document)
        return document


def create_app(service: Service) -> FastAPI:
    cors = Middleware(
        CORSMiddleware,
        allow_origins=service.settings.cors_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        expose_headers=_EXPOSED,
    )
    app = _App(
        title="Seamline",
        summary="Compiles what TensorRT can take of an ONNX model, and leaves the rest to ONNX Runtime.",
        version=system.VERSION,
        middleware=[Middleware(Tracing, service), cors, Middleware(Guard, service)],
        generate_unique_id_function=lambda route: route.name,
        # Both pages would run scripts from another host, in the origin that holds the console's key.
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service = service
    problems.install(app)
    for router in _ROUTERS:
        app.include_router(router)
    pages.mount(app)
    return app
