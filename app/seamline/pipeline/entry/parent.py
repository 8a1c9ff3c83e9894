"""What a job's process asks of the process that started it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from seamline.isolation import ask_parent
from seamline.schema.build import BuildRequest, BuildResult
from seamline.schema.execution import GpuRequest, GpuResult
from seamline.schema.progress import Progress


class Parent:
    """The builder, the cache and the GPUs that the parent was handed."""

    def __init__(self, has_builder: bool, has_cache: bool, has_gpus: bool) -> None:
        self.builder = self if has_builder else None
        self.cache = self if has_cache else None
        self.gpus = self if has_gpus else None

    def build(self, requests: Sequence[BuildRequest]) -> list[BuildResult]:
        return list(ask_parent(["build", [request.model_dump(mode="json") for request in requests]]))

    def call(self, request: GpuRequest) -> GpuResult:
        return GpuResult.model_validate(ask_parent(["gpu", request.model_dump(mode="json")]))

    def get(self, key: str, into: Path) -> bool:
        return bool(ask_parent(["get", key, str(into)]))

    def put(self, key: str, source: Path) -> None:
        ask_parent(["put", key, str(source)])

    def report(self, progress: Progress) -> None:
        ask_parent(["progress", progress.model_dump(mode="json")])

    def tell_digest(self, path: Path, sha256: str) -> None:
        ask_parent(["digest", str(path), sha256])
