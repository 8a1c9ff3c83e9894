"""What happens around every request, whichever route takes it."""

from __future__ import annotations

import logging
import re
import secrets
import time

from anyio import to_thread
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from seamline.api.guard import check_browser_headers
from seamline.api.logs import REQUEST_ID
from seamline.api.problems import problem, problem_for
from seamline.api.service import Service
from seamline.errors import ForbiddenError, SeamlineError

logger = logging.getLogger("seamline.http")

_GIVEN_ID = re.compile(r"[A-Za-z0-9._:-]{1,100}")
_PROBES = ("/healthz", "/readyz", "/metrics")
_METHODS = ("GET", "HEAD", "POST", "PATCH", "DELETE", "OPTIONS")


class Tracing:
    """Gives a request its id, and logs and counts it."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._metrics = service.metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _GIVEN_ID.fullmatch(given) else secrets.token_hex(8)
        status, started = 500, time.perf_counter()

        async def send_marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                headers = MutableHeaders(scope=message)
                headers["X-Request-ID"] = request_id
                headers["X-Content-Type-Options"] = "nosniff"
                headers.setdefault("Referrer-Policy", "same-origin")
                headers.setdefault("Cache-Control", "no-store")
            await send(message)

        token = REQUEST_ID.set(request_id)
        try:
            await self._app(scope, receive, send_marked)
        finally:
            self._record(scope, status, time.perf_counter() - started)
            REQUEST_ID.reset(token)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # The route's template stands in for the path, which can hold a link's secret.
        route = getattr(scope.get("route"), "path", "other")
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self._metrics.count_request(method, route, status, seconds)
        state = scope.get("state", {})
        caller = state.get("caller")
        about = {
            "method": method,
            "route": route,
            "status": status,
            "seconds": round(seconds, 4),
            "client": (scope.get("client") or [""])[0],
            "project": caller and caller.project,
            "actor": caller and caller.actor,
            "job_id": state.get("job_id") or scope.get("path_params", {}).get("job_id", "")[:80],
        }
        level = logging.DEBUG if route in _PROBES and status < 400 else logging.INFO
        logger.log(level, "%s %s %d", method, route, status, extra=about)


class Guard:
    """Turns web pages away from an open service, and answers an unforeseen error with a problem."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._access = service.access
        self._hosts = {host.lower() for host in service.settings.allowed_hosts}
        self._origins = service.settings.cors_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        answered = False

        async def send_noting(message: Message) -> None:
            nonlocal answered
            answered = True
            await send(message)

        try:
            if not self._access.locked:
                await self._check(Headers(scope=scope))
            await self._app(scope, receive, send_noting)
        except Exception as error:
            # Once the status is out, only a cut connection can tell the client that the body is short.
            if answered:
                raise
            if isinstance(error, SeamlineError):
                await problem_for(error)(scope, receive, send)
                return
            logger.exception("A request failed.")
            detail = "The server met a fault of its own. Its log has the cause, under this request_id."
            await problem(500, SeamlineError.code, detail)(scope, receive, send)

    async def _check(self, headers: Headers) -> None:
        try:
            check_browser_headers(headers, self._hosts, self._origins)
        except ForbiddenError:
            if not await to_thread.run_sync(self._access.check_locked):
                raise
