"""Errors as RFC 9457 problem documents. This is the only place where an error gets its HTTP status."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from seamline import errors
from seamline.api.logs import REQUEST_ID
from seamline.schema.api import Problem
from seamline.schema.base import explain_each

MEDIA_TYPE = "application/problem+json"

logger = logging.getLogger(__name__)

_STATUSES: dict[type, int] = {
    errors.UnauthenticatedError: 401,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.PreconditionError: 412,
    errors.LimitError: 413,
    errors.QuotaError: 413,
    errors.InputError: 422,
    errors.QueueFullError: 429,
    errors.RateLimitError: 429,
    errors.UnavailableError: 503,
    errors.DiskFullError: 507,
    errors.SeamlineError: 500,
}
_RETRY_SECONDS = 5
_MAX_DETAIL = 8000


def problem(
    status: int,
    code: str,
    detail: str,
    headers: Mapping[str, str] | None = None,
    example: dict[str, Any] | None = None,
) -> Response:
    if len(detail) > _MAX_DETAIL:
        detail = f"{detail[: _MAX_DETAIL // 2]} ... {detail[-_MAX_DETAIL // 2 :]}"
        example = None
    document = Problem(
        type=f"urn:seamline:problem:{code}",
        title=HTTPStatus(status).phrase,
        status=status,
        code=code,
        detail=detail.encode(errors="replace").decode(),
        example=example,
        request_id=REQUEST_ID.get(),
    )
    return Response(json.dumps(document.model_dump()) + "\n", status, headers, MEDIA_TYPE)


def status_of(error: errors.SeamlineError) -> int:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)


def problem_for(error: errors.SeamlineError) -> Response:
    status = status_of(error)
    headers = {}
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    elif status in (429, 503):
        wait = error.retry_after if isinstance(error, errors.RateLimitError) else _RETRY_SECONDS
        headers["Retry-After"] = str(wait)
    if status >= 500:
        logger.error("%s", error.detail, extra={"code": error.code, "cause": error.__cause__})
    return problem(status, error.code, error.detail, headers, error.example)


def install(app: FastAPI) -> None:
    @app.exception_handler(errors.SeamlineError)
    async def ours(_: Request, error: errors.SeamlineError) -> Response:
        return problem_for(error)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        found = error.errors()
        is_job = request.url.path.endswith("/v1/jobs") and found[0]["loc"][0] == "body"
        kind = errors.InvalidOptionsError if is_job else errors.InputError
        return problem_for(kind(explain_each([{**each, "loc": each["loc"][1:]} for each in found])))

    @app.exception_handler(HTTPException)
    async def unrouted(request: Request, error: HTTPException) -> Response:
        detail = f"{error.detail}: {request.method} {request.scope['path'][:200]}. See /openapi.json."
        return problem(error.status_code, HTTPStatus(error.status_code).name.lower(), detail, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def cut(*_: object) -> Response:
        return problem(400, errors.InputError.code, "The connection was closed before the body had arrived.")
