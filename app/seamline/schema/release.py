"""Releases, their aliases and their provenance. docs/releases.md describes them."""

from __future__ import annotations

import re
from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, JsonValue

from seamline.errors import InputError, shortened
from seamline.schema.base import Frozen, Strict
from seamline.schema.diff import Figures
from seamline.schema.job import Artifact, Delivery
from seamline.schema.manifest import Toolchain

MOST_VERSIONS = 2**53

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_ALIAS = re.compile(r"[A-Za-z][A-Za-z0-9._-]{0,62}")
_VERSION = re.compile(r"[0-9]{1,15}")


def _name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise ValueError(
            f"'{shortened(text)}' cannot name a release. Use up to 100 letters, digits, '.', '_' and '-', "
            "with a letter or digit first"
        )
    return text


def _alias(text: str) -> str:
    if text == "aliases":
        raise ValueError("'aliases' cannot name an alias, since the routes use that word")
    if not _ALIAS.fullmatch(text):
        raise ValueError(
            f"'{shortened(text)}' cannot name an alias. Use up to 63 letters, digits, '.', '_' and '-', "
            "with a letter first"
        )
    return text


def _version_or_alias(text: str) -> str:
    return text if _VERSION.fullmatch(text) else _alias(text)


Name = Annotated[str, AfterValidator(_name)]
AliasName = Annotated[str, AfterValidator(_alias)]
VersionOrAlias = Annotated[str, AfterValidator(_version_or_alias)]


def split_reference(text: str) -> tuple[str, str]:
    """The two parts of NAME@ALIAS or NAME@VERSION."""
    name, at, rest = text.partition("@")
    if not at:
        raise InputError(f"'{shortened(text)}' names no release. Write NAME@ALIAS or NAME@VERSION.")
    try:
        return _name(name), _version_or_alias(rest)
    except ValueError as error:
        raise InputError(f"{error}.") from None


class ReleaseRequest(Strict):
    name: Name = Field(description="Up to 100 letters, digits, '.', '_' and '-', like 'search-encoder'.")
    job_id: str = Field(max_length=200, description="A compile that succeeded.")


class LeastAccuracy(Frozen):
    """The least of each figure over all outputs. Null where no output has that figure."""

    cosine: float | None = None
    snr_db: float | None = None
    top1_agreement: float | None = None


class Release(Frozen):
    """One version of a name. Only `aliases` ever changes."""

    name: str
    version: int
    aliases: tuple[str, ...] = Field((), description="Those that point to it now.")
    job_id: str
    labels: dict[str, str] = Field(description="The job's.")
    model_id: str
    model_name: str
    dataset_id: str | None
    calibration_dataset_id: str | None
    figures: Figures = Field(description="Size, coverage, precision, error and latency.")
    accuracy: LeastAccuracy = Field(description="Of the compiled model against the uploaded one.")
    baseline: str | None = Field(None, description="What the job was gated against: NAME@VERSION or a job.")
    baseline_accuracy: LeastAccuracy | None = Field(None, description="Against the baseline's outputs.")
    artifacts: tuple[Artifact, ...]
    created_by: str
    created_at: datetime

    @property
    def reference(self) -> str:
        return f"{self.name}@{self.version}"


class ReleaseName(Frozen):
    """A name that has versions."""

    name: str
    versions: int = Field(description="How many there are.")
    latest_version: int
    released_at: datetime = Field(description="When the latest was made.")
    aliases: dict[str, int] = Field(description="The version that each points to.")


class AliasRequest(Strict):
    version: int = Field(ge=1, lt=MOST_VERSIONS, strict=True)


class AliasMove(Frozen):
    """One change of an alias. Its latest move is the alias's state."""

    name: str
    alias: str
    version: int | None = Field(description="Null where the move deleted the alias.")
    previous_version: int | None = Field(description="Null where the move made the alias.")
    action: Literal["move", "rollback", "delete"]
    number: int = Field(description="Counts the alias's moves from 1.")
    rollback_version: int | None = Field(description="Where rolling this move back leads, if anywhere.")
    moved_by: str
    moved_at: datetime
    webhook: Delivery | None = Field(None, description="Null if the project had no webhook.")


class ProjectWebhook(Frozen):
    url: str = Field(description="Each move of an alias is posted to it.")


class SourceFile(Frozen):
    name: str = Field(description="At the time of the release.")
    sha256: str
    size: int


class ReleaseProvenance(Frozen):
    """What a release was made from, by whom and with what. It is written once."""

    name: str
    version: int
    created_by: str
    created_at: datetime
    job_id: str
    labels: dict[str, str]
    submitted_by: str
    reused_from: str | None = Field(description="The earlier job that built the artifacts, if another did.")
    baseline: str | None = Field(description="What the job was gated against: NAME@VERSION or a job.")
    model: SourceFile
    samples: SourceFile | None
    calibration: SourceFile | None
    options: dict[str, JsonValue] = Field(description="With every default filled in.")
    options_sha256: str = Field(description="Of `options` as ASCII JSON, with sorted keys and no spaces.")
    versions: dict[str, str] = Field(description="Of Seamline and the libraries that shaped the result.")
    toolchains: tuple[Toolchain, ...]
    artifacts: tuple[Artifact, ...]
