"""The route class that checks access before anything of a request is read."""

from __future__ import annotations

import json
from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from anyio import to_thread
from fastapi import APIRouter, Query
from fastapi.routing import APIRoute
from pydantic_core import from_json
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response

from seamline.api.access import require
from seamline.api.service import service_of
from seamline.errors import InputError, LimitError
from seamline.schema.access import Role

ROLE = "x-role"
PUBLIC: dict[str, Any] = {ROLE: None, "security": []}

Limit = Annotated[int, Query(ge=1, le=1000, description="The most items in a page.")]
Cursor = Annotated[str | None, Query(max_length=200, description="An earlier page's `next_cursor`.")]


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
                request = await _JsonRequest.read(request, service.settings.max_json_bytes)
            return await handle(request)

        return guarded


class _JsonRequest(Request):
    """JSON as people send it: under any Content-Type, with a BOM, or in UTF-16."""

    @classmethod
    async def read(cls, request: Request, limit: int) -> _JsonRequest:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise LimitError(f"The body is over {limit:,} bytes (SEAMLINE_MAX_JSON_BYTES).")
        try:
            document = from_json(body.decode(json.detect_encoding(body)), allow_inf_nan=False)
        except ValueError as error:
            raise InputError(f"The body is not JSON: {error}.") from None
        if not isinstance(document, dict):
            raise InputError("The body must be a JSON object.")
        MutableHeaders(scope=request.scope)["content-type"] = "application/json"
        parsed = cls(request.scope, request.receive)
        parsed._body, parsed._json = bytes(body), document
        return parsed
