"""One execution or timing of engines, as it travels to whichever machine has their GPU."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from pydantic import Field, JsonValue, StringConstraints

from seamline.schema.base import Frozen

FileName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]*$", max_length=200)]
"""A file's name in one flat folder."""


class GpuRequest(Frozen):
    target: str | None = Field(description="None for a job without targets.")
    inputs: dict[FileName, Path] = Field(description="The files to bring, external weights included.")
    outputs: dict[FileName, Path] = Field(description="The files to bring back, if they were written.")
    work: dict[str, JsonValue] = Field(description="For `run_on_gpu`. It names files by those names only.")


class GpuResult(Frozen):
    """A failed execution is a result, not an exception: the pipeline repairs it."""

    error: str | None = None
