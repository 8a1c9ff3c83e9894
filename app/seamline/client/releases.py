"""The client's calls on releases. A reference is NAME@VERSION or NAME@ALIAS."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from seamline.atomic import atomic_write
from seamline.client import transfer
from seamline.client.connection import Connection, segment
from seamline.errors import InputError
from seamline.schema.api import Link
from seamline.schema.artifacts import is_artifact_name
from seamline.schema.job import Page
from seamline.schema.release import (
    AliasMove,
    ProjectWebhook,
    Release,
    ReleaseName,
    ReleaseProvenance,
    split_reference,
)
from seamline.schema.report import Report

Expected = int | Literal["none"] | None
"""The version that an alias must point to, or 'none' if it must not exist. None: anything."""

PROVENANCE = "provenance.json"


class Releases:
    """`Client.releases`. A change that is retried after a lost answer is still made once."""

    def __init__(self, server: Connection, on_transfer: transfer.OnTransfer) -> None:
        self._server = server
        self._on_transfer = on_transfer

    def create(self, name: str, job_id: str, *, idempotency_key: str | None = None) -> Release:
        """The name's next version, from a compile that succeeded."""
        body, headers = {"name": name, "job_id": job_id}, _headers(None, idempotency_key)
        return self._server.call(Release, "POST", "/v1/releases", json=body, headers=headers)

    def get(self, reference: str) -> Release:
        return self._server.call(Release, "GET", _path(reference))

    def names(self) -> Iterator[ReleaseName]:
        """In alphabetical order."""
        return self._server.items(Page[ReleaseName], "/v1/releases")

    def versions(self, name: str) -> Iterator[Release]:
        """Newest first."""
        return self._server.items(Page[Release], f"/v1/releases/{_word(name)}")

    def delete(self, reference: str) -> None:
        """NAME@VERSION. Raises `ConflictError` while an alias points to it."""
        self._server.send("DELETE", _path(reference))

    def promote(
        self, reference: str, alias: str, *, expect: Expected | Literal["baseline"] = None
    ) -> AliasMove:
        """Point `alias` to a release. Raises `PreconditionError` unless it is where `expect` says.

        'baseline' expects the version that the release's job was gated against.
        """
        release = self.get(reference)
        headers = _headers(_baseline_version(release) if expect == "baseline" else expect)
        path = f"/v1/releases/{release.name}/aliases/{_word(alias)}"
        return self._server.call(AliasMove, "PUT", path, json={"version": release.version}, headers=headers)

    def roll_back(self, alias: str, *, expect: Expected = None) -> AliasMove:
        """Undo the latest move of NAME@ALIAS that is not undone yet."""
        return self._server.call(
            AliasMove, "POST", f"{_alias_path(alias)}/rollback", headers=_headers(expect)
        )

    def delete_alias(self, alias: str, *, expect: Expected = None) -> None:
        self._server.send("DELETE", _alias_path(alias), headers=_headers(expect))

    def history(self, alias: str) -> Iterator[AliasMove]:
        """The moves of NAME@ALIAS, newest first."""
        return self._server.items(Page[AliasMove], f"{_alias_path(alias)}/history")

    def report(self, reference: str) -> Report:
        return self._server.call(Report, "GET", f"{_path(reference)}/report")

    def provenance(self, reference: str) -> ReleaseProvenance:
        return self._server.call(ReleaseProvenance, "GET", f"{_path(reference)}/provenance")

    def download(
        self, reference: str, folder: str | os.PathLike[str], names: Iterable[str] | None = None
    ) -> Release:
        """All files are of one version, even if an alias moves meanwhile.

        Without `names`, another version's artifacts then leave the folder, and provenance.json comes last.
        """
        release, folder = self.get(reference), Path(folder)
        path, provenance = _path(release.reference), folder / PROVENANCE
        if names is not None:
            transfer.download_all(self._server, path, release.artifacts, names, folder, self._on_transfer)
            return release
        document = self.provenance(release.reference).model_dump_json(indent=1) + "\n"
        with transfer.writing(provenance):
            # While the files are of two versions, none must vouch for them.
            provenance.unlink(missing_ok=True)
        files = transfer.download_all(self._server, path, release.artifacts, None, folder, self._on_transfer)
        with transfer.writing(provenance):
            for other in set(folder.iterdir()) - set(files):
                if is_artifact_name(other.name) and other.is_file():
                    other.unlink()
            with atomic_write(provenance) as file:
                file.write(document.encode())
        return release

    def link(self, reference: str, name: str = "report.html", *, seconds: int | None = None) -> Link:
        """A short-lived address of an artifact that needs no key."""
        path = f"{_path(reference)}/artifacts/{segment(name)}/link"
        return self._server.call(Link, "POST", path, params={} if seconds is None else {"seconds": seconds})

    def webhook(self) -> ProjectWebhook:
        return self._server.call(ProjectWebhook, "GET", "/v1/webhook")

    def set_webhook(self, url: str, secret: str | None = None) -> ProjectWebhook:
        """Have each later move of the project's aliases posted to `url`."""
        return self._server.call(ProjectWebhook, "PUT", "/v1/webhook", json={"url": url, "secret": secret})

    def delete_webhook(self) -> None:
        self._server.send("DELETE", "/v1/webhook")


def _path(reference: str) -> str:
    return "/v1/releases/{}/{}".format(*split_reference(reference))


def _alias_path(reference: str) -> str:
    name, alias = split_reference(reference)
    if alias.isdecimal():
        raise InputError(f"'{reference}' names a version. Name an alias, like {name}@production.")
    return f"/v1/releases/{name}/aliases/{alias}"


def _word(text: str) -> str:
    """The server reads an escaped slash as a slash, and would take the rest for another route."""
    if "/" in text:
        raise InputError(f"'{text}' cannot be a name or an alias, since it has a slash.")
    return segment(text)


def _headers(expect: Expected, idempotency_key: str | None = None) -> dict[str, Any]:
    headers = {"Idempotency-Key": idempotency_key or str(uuid.uuid4())}
    if expect == "none":
        return headers | {"If-None-Match": "*"}
    return headers if expect is None else headers | {"If-Match": f'"{expect}"'}


def _baseline_version(release: Release) -> int:
    name, at, version = (release.baseline or "").partition("@")
    if not at or name != release.name:
        raise InputError(
            f"{release.reference} was not gated against a release of '{release.name}', so it has no baseline "
            "to expect. Expect a version's number instead."
        )
    return int(version)
