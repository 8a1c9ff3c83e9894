"""A GPU, and what was measured on it."""

from __future__ import annotations

from collections.abc import Iterable

from pydantic import Field

from seamline.schema.base import Frozen, absent


class Device(Frozen):
    name: str
    capability: str = Field(description="Like 'sm90'.")
    memory_bytes: int
    driver: str = Field(description="The newest CUDA version that the driver supports, like '13.0'.")


class Latency(Frozen):
    p50_ms: float
    p99_ms: float
    runs_per_second: float
    device_memory_bytes: int | None = None


class Measurement(Frozen):
    """Taken at the opt shapes, never estimated."""

    target: str | None = absent("Whose engines were timed. Absent in a job without targets.")
    device: Device
    latency: Latency
    baseline: Latency = Field(description="The same work in ONNX Runtime.")
    baseline_provider: str
    speedup: float = Field(description="The baseline's p50 over ours.")


def slowest(measurements: Iterable[Measurement]) -> Measurement | None:
    return max(measurements, key=lambda each: each.latency.p50_ms, default=None)
