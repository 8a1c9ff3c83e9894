"""What a session runs: a whole bundle, or some partitions of a job that is still being verified."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import Field

from seamline.nvidia.editions import EDITIONS
from seamline.schema.base import Frozen
from seamline.schema.kv_cache import KvCache
from seamline.schema.manifest import Partition
from seamline.schema.tensor import Tensor


class Program(Frozen):
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    partitions: tuple[Partition, ...]
    files: dict[str, Path] = Field(description="Where each partition's `onnx` and `engine` lie.")
    hashes: dict[str, str] = Field({}, description="The SHA-256 of those files, where a manifest has them.")
    kv_cache: KvCache | None = None
    tf32: bool = False
    version_compatible: bool = Field(False, description="The engines carry their own runtime, as host code.")
    custom_op_libraries: tuple[Path, ...] = ()
    tensorrt_plugins: tuple[Path, ...] = ()

    def only(self, partition: Partition) -> Self:
        """One partition, with its own boundary as inputs and outputs."""
        boundary = {"inputs": partition.inputs, "outputs": partition.outputs}
        return self.model_copy(update={**boundary, "partitions": (partition,)})


def has_engine(partition: Partition) -> bool:
    """Whether the runtime can execute the partition's engine. A plugin backend's is opaque to it."""
    return partition.engine is not None and partition.executor in EDITIONS


def last_uses(partitions: Sequence[Partition], kept: Sequence[Tensor]) -> list[list[str]]:
    """For each partition, the tensors that nothing needs after it."""
    last = {tensor.name: step for step, part in enumerate(partitions) for tensor in _boundary(part)}
    for tensor in kept:
        last.pop(tensor.name, None)
    dead: list[list[str]] = [[] for _ in partitions]
    for name, step in last.items():
        dead[step].append(name)
    return dead


def plan_buffers(partitions: Sequence[Partition], kept: Sequence[Tensor]) -> dict[str, int]:
    """A buffer's number for each tensor. Two tensors share one only if they are never alive together."""
    buffers: dict[str, int] = {}
    idle: list[int] = []
    count = 0
    for partition, dead in zip(partitions, last_uses(partitions, kept), strict=True):
        for tensor in _boundary(partition):
            if tensor.name not in buffers:
                buffers[tensor.name] = idle.pop() if idle else count
                count = max(count, buffers[tensor.name] + 1)
        idle.extend(buffers[name] for name in dead)
    return buffers


def _boundary(partition: Partition) -> tuple[Tensor, ...]:
    return (*partition.inputs, *partition.outputs)
