"""The route class that checks access before anything of a request is read."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Header, Query
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response

from seamline.api import bodies
from seamline.api.access import require
from seamline.api.service import service_of
from seamline.schema.access import Role

ROLE = "x-role"
PUBLIC: dict[str, Any] = {ROLE: None, "security": []}

Limit = Annotated[int, Query(ge=1, le=1000, description="The most items in a page.")]
Cursor = Annotated[str | None, Query(max_length=200, description="An earlier page's `next_cursor`.")]
IdempotencyKey = Annotated[
    str | None,
    Header(description="Sending the same key and body again gives the same answer, and does nothing."),
]


def needs(role: Role) -> dict[str, Any]:
    """A route's `openapi_extra`. The role that is published is thus the role that is enforced."""
    return {ROLE: role, "security": [{"bearer": []}]}


def make_router(prefix: str, tag: str) -> APIRouter:
    return APIRouter(prefix=prefix, tags=[tag], route_class=_GuardedRoute)


class _GuardedRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        # There is no default: a route that names no role fails at import.
        role = (self.openapi_extra or {})[ROLE]

        async def guarded(request: Request) -> Response:
            service = await service_of(request)
            if role is not None:
                authorization = request.headers.get("authorization", "")
                request.state.caller = caller = await to_thread.run_sync(
                    service.access.identify, authorization
                )
                service.rates.admit(caller.project)
                require(caller, role)
            if self.body_field is not None:
                body = await bodies.receive(request, service.settings.max_json_bytes)
                request = _ValidatedRequest(request, await to_thread.run_sync(self._validate, body))
            return await handle(request)

        return guarded

    def _validate(self, body: bytearray) -> Any:
        """FastAPI would do this on the event loop, and answer nobody else meanwhile."""
        assert self.body_field is not None
        value, errors = self.body_field.validate(bodies.parse(body), loc=("body",))
        if errors:
            raise RequestValidationError(errors)
        return value


class _ValidatedRequest(Request):
    """Hands FastAPI a finished model as the JSON, whatever the Content-Type was."""

    def __init__(self, request: Request, model: Any) -> None:
        MutableHeaders(scope=request.scope)["content-type"] = "application/json"
        super().__init__(request.scope, request.receive)
        self._model = model

    async def body(self) -> bytes:
        return b"{}"

    async def json(self) -> Any:
        return self._model
