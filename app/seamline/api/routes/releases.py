"""Releases and their files, by version or by alias."""

from __future__ import annotations

from typing import Annotated

from anyio import to_thread
from fastapi import Depends, Path, Request, Response

from seamline.api import links
from seamline.api.conditions import etag
from seamline.api.openapi import DOWNLOAD, UNCHANGED
from seamline.api.routes.artifacts import LinkSeconds, create_link, send
from seamline.api.routing import Cursor, IdempotencyKey, Limit, make_router, needs
from seamline.api.service import TheCall
from seamline.errors import ConflictError
from seamline.releases.versions import Versions
from seamline.schema.api import Link
from seamline.schema.job import Artifact, Page
from seamline.schema.release import (
    Name,
    Release,
    ReleaseName,
    ReleaseProvenance,
    ReleaseRequest,
    VersionOrAlias,
)
from seamline.schema.report import Report

router = make_router("/v1/releases", "releases")

_RELEASE = "/{name}/{version}"
_ARTIFACT = f"{_RELEASE}/artifacts/{{file}}"

Version = Annotated[VersionOrAlias, Path(description="A version's number, or an alias.")]


async def _release(call: TheCall, name: Name, version: Version) -> Release:
    return await to_thread.run_sync(Versions(call.store).get, call.project, name, version)


TheRelease = Annotated[Release, Depends(_release)]


@router.post("", status_code=201, openapi_extra=needs("submit"))
def create_release(
    call: TheCall, given: ReleaseRequest, response: Response, idempotency_key: IdempotencyKey = None
) -> Release:
    """Make the name's next version from a compile that succeeded."""
    release, created = Versions(call.store).create(call.origin(idempotency_key), given)
    response.headers["Location"] = f"/v1/releases/{release.name}/{release.version}"
    if created:
        call.audit("release.create", release.reference)
    else:
        response.headers["Idempotent-Replayed"] = "true"
    return release


@router.get("", openapi_extra=needs("read"))
def list_release_names(call: TheCall, limit: Limit = 50, cursor: Cursor = None) -> Page[ReleaseName]:
    """Each name with its aliases, in alphabetical order."""
    return Versions(call.store).names(call.project, limit=limit, cursor=cursor)


@router.get("/{name}", openapi_extra=needs("read"))
def list_releases(call: TheCall, name: Name, limit: Limit = 50, cursor: Cursor = None) -> Page[Release]:
    """The name's versions, newest first, each with its size, coverage and accuracy."""
    return Versions(call.store).list(call.project, name, limit=limit, cursor=cursor)


@router.get(_RELEASE, openapi_extra=needs("read"))
async def get_release(release: TheRelease, response: Response) -> Release:
    """The ETag is the version, and serves as If-Match for moving the alias."""
    response.headers.update(etag(release.version))
    return release


@router.delete(_RELEASE, status_code=204, openapi_extra=needs("admin"))
def delete_release(call: TheCall, name: Name, version: Version) -> None:
    """Refused while an alias points to it. Its job, model and samples stay, as ordinary ones."""
    release = Versions(call.store).get(call.project, name, version)
    if not version.isdecimal():
        raise ConflictError(
            f"The alias '{version}' points to {release.reference}. Move or delete the alias first, "
            "and then delete the version by its number."
        )
    call.store.adjust_reserve()
    Versions(call.store).delete(call.project, release.name, release.version)
    call.audit("release.delete", release.reference)


@router.get(f"{_RELEASE}/provenance", openapi_extra=needs("read"))
def get_release_provenance(call: TheCall, name: Name, version: Version) -> ReleaseProvenance:
    """The job's id and labels, and the hashes of its model, samples, options and artifacts."""
    return Versions(call.store).provenance(call.project, name, version)


@router.get(f"{_RELEASE}/report", response_model=Report, responses=UNCHANGED, openapi_extra=needs("read"))
async def get_release_report(call: TheCall, request: Request, release: TheRelease) -> Response:
    """Its `report.json`."""
    return await download_release_artifact(call, request, release, "report.json")


@router.get(f"{_RELEASE}/artifacts", openapi_extra=needs("read"))
async def list_release_artifacts(release: TheRelease) -> tuple[Artifact, ...]:
    """Their names, sizes and SHA-256."""
    return release.artifacts


@router.head(
    _ARTIFACT,
    name="head_release_artifact",
    response_class=Response,
    responses=DOWNLOAD,
    openapi_extra=needs("read"),
)
@router.get(_ARTIFACT, response_class=Response, responses=DOWNLOAD, openapi_extra=needs("read"))
async def download_release_artifact(
    call: TheCall, request: Request, release: TheRelease, file: str
) -> Response:
    """Like a job's artifact. Content-Location names the version that answered."""
    response = await send(call.service, request, links.Target(call.project, release.job_id, file))
    if response.status_code < 400:
        response.headers["Content-Location"] = (
            f"/v1/releases/{release.name}/{release.version}/artifacts/{file}"
        )
    return response


@router.post(f"{_ARTIFACT}/link", openapi_extra=needs("read"))
def create_release_link(
    call: TheCall, request: Request, release: TheRelease, file: str, seconds: LinkSeconds = None
) -> Link:
    """A short-lived link that needs no key. It stays with this version when the alias moves."""
    return create_link(call, request, release.job_id, file, seconds)
