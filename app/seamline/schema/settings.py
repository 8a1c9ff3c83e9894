"""The configuration of the pipeline and of local jobs, read from `SEAMLINE_*` variables."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict, SettingsError

from seamline.errors import InputError
from seamline.schema.base import explain
from seamline.schema.config import GIB, PipelineConfig


class PipelineSettings(BaseSettings, PipelineConfig):
    model_config = SettingsConfigDict(env_prefix="SEAMLINE_", env_ignore_empty=True, frozen=True)

    @classmethod
    def read(cls, **overrides: Any) -> Self:
        """Settings from the environment; an override that is not None wins."""
        try:
            return cls(**{name: value for name, value in overrides.items() if value is not None})
        except ValidationError as error:
            raise InputError(f"A SEAMLINE_* setting is wrong. {explain(error)}") from None
        except SettingsError as error:
            raise InputError(f"A SEAMLINE_* setting is wrong: {error}. Write a list as JSON.") from None

    def pipeline_config(self) -> PipelineConfig:
        """The part that may be shown to a child process."""
        return PipelineConfig(**{name: getattr(self, name) for name in PipelineConfig.model_fields})


class LocalSettings(PipelineSettings):
    """For jobs that run without a server."""

    cache_dir: Path | None = Field(None, description="Default: `seamline` in the user's cache folder.")
    max_cache_bytes: int = Field(10 * GIB, ge=0, description="0 turns the cache off.")
