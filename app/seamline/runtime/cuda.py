"""The few CUDA driver calls that the runtime makes."""

from __future__ import annotations

from typing import Any

from seamline.errors import ExecutionError


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a cuda-bindings call, which returns its status first."""
    status, *values = result
    if status:
        raise ExecutionError(f"A CUDA call failed with {status.name}.")
    return values[0] if values else None
