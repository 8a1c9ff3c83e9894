"""What a job has made, by key or by signed link."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from datetime import UTC, datetime, timedelta
from typing import Annotated

from anyio import to_thread
from fastapi import Query, Request, Response

from seamline.api import links
from seamline.api.downloads import download
from seamline.api.openapi import DOWNLOAD, UNCHANGED
from seamline.api.problems import status_of
from seamline.api.routing import PUBLIC, make_router, needs
from seamline.api.service import Service, TheCall, TheService
from seamline.console import pages
from seamline.errors import ForbiddenError, InputError, NotFoundError
from seamline.schema.api import Link
from seamline.schema.job import Artifact
from seamline.schema.report import Report

router = make_router("/v1", "artifacts")

_ARTIFACT = "/jobs/{job_id}/artifacts/{name}"
_LINK_SECONDS = 300

LinkSeconds = Annotated[int | None, Query(ge=1, description=f"Its life. Default: {_LINK_SECONDS}.")]


@router.get("/jobs/{job_id}/report", response_model=Report, responses=UNCHANGED, openapi_extra=needs("read"))
async def get_report(call: TheCall, request: Request, job_id: str) -> Response:
    """The job's `report.json`. A job that failed a gate or its verification has one too."""
    return await send(call.service, request, links.Target(call.project, job_id, "report.json"))


@router.get("/jobs/{job_id}/artifacts", openapi_extra=needs("read"))
def list_artifacts(call: TheCall, job_id: str) -> tuple[Artifact, ...]:
    """All of them or, until the job has ended, none."""
    return call.store.jobs.artifacts(call.project, job_id)


@router.head(
    _ARTIFACT, name="head_artifact", response_class=Response, responses=DOWNLOAD, openapi_extra=needs("read")
)
@router.get(_ARTIFACT, response_class=Response, responses=DOWNLOAD, openapi_extra=needs("read"))
async def download_artifact(call: TheCall, request: Request, job_id: str, name: str) -> Response:
    """The bytes. Honours Range, If-Range and If-None-Match; the ETag is the SHA-256."""
    return await send(call.service, request, links.Target(call.project, job_id, name))


@router.post(f"{_ARTIFACT}/link", openapi_extra=needs("read"))
def create_link(call: TheCall, request: Request, job_id: str, name: str, seconds: LinkSeconds = None) -> Link:
    """A short-lived link that needs no key."""
    settings = call.service.settings
    seconds = seconds or min(_LINK_SECONDS, settings.max_link_seconds)
    if seconds > settings.max_link_seconds:
        raise InputError(f"seconds: at most {settings.max_link_seconds} (SEAMLINE_MAX_LINK_SECONDS).")
    call.store.jobs.artifact(call.project, job_id, name)
    expires_at = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=seconds)
    token = links.sign(links.Target(call.project, job_id, name), expires_at, call.service.link_secret)
    call.audit("link.create", f"{job_id}/{name}")
    path, root = f"/v1/links/{token}", settings.public_url or str(request.base_url)
    return Link(url=root.rstrip("/") + path, path=path, expires_at=expires_at)


@router.get("/links/{token}", response_class=Response, responses=DOWNLOAD, openapi_extra=PUBLIC)
async def follow_link(service: TheService, request: Request, token: str) -> Response:
    """The artifact that a signed link names. For a link that no longer opens, a browser gets a page."""
    try:
        target = await to_thread.run_sync(lambda: links.verify(token, service.link_secret))
        request.state.job_id = target.job_id
        service.rates.admit(target.project)
        return await send(service, request, target)
    except (ForbiddenError, NotFoundError) as error:
        if not pages.is_navigation(request):
            raise
        job_id = error.target.job_id if isinstance(error, links.ExpiredError) else None
        return pages.dead_link(status_of(error), error.detail, job_id)


async def send(service: Service, request: Request, target: links.Target) -> Response:
    store, threads = service.store, service.transfers
    artifact = await to_thread.run_sync(store.jobs.artifact, target.project, target.job_id, target.name)

    async def read(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
        while chunk := await to_thread.run_sync(next, chunks, b"", limiter=threads):
            yield chunk

    async def open_span(span: range) -> AsyncIterator[bytes]:
        place = (target.project, artifact.sha256, span.start, span.stop)
        return read(await to_thread.run_sync(store.blobs.stream, *place, limiter=threads))

    return await download(request, artifact.name, artifact.size, artifact.sha256, open_span)
