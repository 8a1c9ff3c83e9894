"""What the operator sets for the pipeline. Child processes see all of it, so it holds no secret."""

from __future__ import annotations

from pathlib import Path

from pydantic import Field

from seamline.schema.base import Frozen

GIB = 2**30


class PipelineConfig(Frozen):
    """Each field is also a setting: `max_nodes` is `SEAMLINE_MAX_NODES`."""

    default_backend: str = "tensorrt-rtx"
    custom_op_libraries: tuple[Path, ...] = Field((), description="Loaded into ONNX Runtime.")
    tensorrt_plugins: tuple[Path, ...] = Field((), description="Loaded into TensorRT.")

    max_upload_bytes: int = Field(64 * GIB, gt=0)
    max_unpacked_bytes: int = Field(128 * GIB, gt=0)
    max_archive_members: int = Field(20_000, gt=0)
    max_nodes: int = Field(1_000_000, gt=0)
    max_nesting: int = Field(24, gt=0, description="Of subgraphs and function calls.")
    max_fold_bytes: int = Field(4 * GIB, ge=0, description="What constant folding may produce in all.")
    max_samples: int = Field(1000, gt=0)

    inspect_seconds: float = Field(600, gt=0)
    build_seconds: float = Field(3600, gt=0, description="For one engine.")
    job_seconds: float = Field(6 * 3600, gt=0)
    memory_bytes: int | None = Field(None, gt=0, description="Per child. Default: 80% of what there is.")
