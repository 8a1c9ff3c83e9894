"""How far a job has come."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from seamline.schema.base import Frozen

Stage = Literal[
    "load", "normalise", "analyse", "rewrite", "partition", "profile", "build", "verify", "measure", "package"
]


class Progress(Frozen):
    """One line of a job's log."""

    stage: Stage
    fraction: float = Field(ge=0, le=1, description="Of the whole job. It never falls within one run.")
    message: str
