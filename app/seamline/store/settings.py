"""The service's configuration, read from `SEAMLINE_*` variables."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SecretStr, model_validator
from pydantic_settings import NoDecode

from seamline.schema.config import GIB
from seamline.schema.settings import PipelineSettings

DAY = 86_400


def _split(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return json.loads(value) if value.lstrip().startswith("[") else value.replace(",", " ").split()


Words = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split)]
"""A list that may be written as JSON, or with commas or spaces between its items."""


class ServiceSettings(PipelineSettings):
    """Each field is a setting: `data_dir` is `SEAMLINE_DATA_DIR`."""

    data_dir: Path = Field(Path("seamline-data"), description="Scratch files and, by default, all else.")
    database_url: SecretStr | None = Field(None, description="postgresql://... Default: SQLite.")
    database_connections: int = Field(20, ge=4, description="At most, per process.")
    auto_migrate: bool = Field(True, description="False: only `seamline migrate` changes the tables.")
    blob_url: str | None = Field(None, description="s3://bucket/prefix, or a folder. Default: a folder.")
    s3_endpoint: str | None = Field(None, description="For a server other than AWS.")
    s3_region: str | None = None
    s3_access_key_id: str | None = Field(None, description="Default: as AWS's own tools find it.")
    s3_secret_access_key: SecretStr | None = None

    worker_slots: int = Field(1, ge=1, le=256, description="How many jobs a worker runs at once.")
    worker_backends: Words = Field((), description="What a worker offers. Default: all that it can run.")
    require_gpu: bool = Field(False, description="A worker without a usable GPU does not start.")
    worker_timeout_seconds: float = Field(15, ge=1, description="A worker that is silent this long is dead.")
    drain_seconds: float = Field(25, ge=0, description="What a stopping worker gives its jobs to finish.")
    max_attempts: int = Field(3, ge=1, description="A job fails when this many workers died under it.")
    no_worker_seconds: float = Field(900, gt=0, description="How long a job waits for a capable worker.")
    outage_seconds: float = Field(900, ge=0, description="How long a job waits for the blob store.")

    max_stored_bytes: int | None = Field(None, gt=0, description="Per project.")
    max_queued_jobs: int = Field(1000, gt=0, description="Per project.")
    max_cache_bytes: int = Field(50 * GIB, ge=0, description="Of cached engines, per project.")
    retention_days: float = Field(30, ge=0, description="For ended jobs, and for what no job has used.")
    upload_retention_seconds: float = Field(DAY, gt=0, description="For an upload that broke off.")
    audit_retention_days: float = Field(400, gt=0)
    sweep_seconds: float = Field(3600, ge=1, description="Between two sweeps.")
    sweep_grace_seconds: float = Field(DAY, ge=0, description="Before an object that has no row is removed.")

    webhook_hosts: Words = Field((), description="Like 'ci.example.com', '*.example.com' or 'host:8443'.")
    webhook_secret: SecretStr | None = Field(None, description="For jobs that bring none: 'whsec_...'.")
    webhook_retry_seconds: Annotated[tuple[float, ...], NoDecode, BeforeValidator(_split)] = Field(
        (1, 5, 30, 300, 1800, 7200, 18_000, 36_000), description="The waits between attempts."
    )

    @model_validator(mode="after")
    def _whole_credentials(self) -> Self:
        if (self.s3_access_key_id is None) != (self.s3_secret_access_key is None):
            raise ValueError(
                "set both SEAMLINE_S3_ACCESS_KEY_ID and SEAMLINE_S3_SECRET_ACCESS_KEY, or neither"
            )
        return self

    @property
    def scratch_dir(self) -> Path:
        """For files in passing. What a dead process left here is swept."""
        return self.data_dir.absolute() / "scratch"
