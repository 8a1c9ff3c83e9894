"""Documents of the HTTP API that are not about one job."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, JsonValue

from seamline.schema.base import Frozen, Strict, absent, in_words
from seamline.schema.job import Worker

SourceKind = Literal["model", "dataset"]


class Problem(Frozen):
    """An error, as RFC 9457 lays it out."""

    type: str
    title: str
    status: int
    code: str = Field(description="Stable across releases.")
    detail: str = Field(description="The cause and the remedy.")
    example: dict[str, JsonValue] | None = absent("Options like those that are missing.")
    request_id: str = Field("", description="Finds the request in the server's log.")


class Health(Frozen):
    status: Literal["ok"]
    version: str


class BackendInfo(Frozen):
    name: str
    summary: str
    needs_gpu: bool
    default: bool
    options_schema: dict[str, JsonValue] = Field(description="The JSON Schema of its `backend_options`.")
    workers: tuple[Worker, ...] = Field(description="The live ones that serve it.")


class UploadRequest(Strict):
    kind: SourceKind = "model"
    name: str = Field("", max_length=1000, description="The file's name.")
    size: int = Field(gt=0, lt=2**53)
    sha256: Annotated[str, Field(pattern=r"^[0-9a-fA-F]{64}$"), in_words("give 64 hexadecimal digits")]


class Upload(Frozen):
    """A file that arrives in parts."""

    id: str
    kind: SourceKind
    name: str
    size: int
    sha256: str
    received: int = Field(description="Send the bytes from here on. Equal to `size`: complete the upload.")


class Link(Frozen):
    url: str = Field(description="Whoever has it can download the artifact until it expires.")
    path: str = Field(description="The same, from the service's root.")
    expires_at: datetime
