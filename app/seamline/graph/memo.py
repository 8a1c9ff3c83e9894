"""Doing something once for each weight, whichever thread asks first."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import onnx_ir as ir

T = TypeVar("T")


@dataclass
class _Entry(Generic[T]):
    # Weak, so that having been seen keeps no computed tensor in memory.
    tensor: weakref.ref[ir.TensorProtocol]
    lock: threading.Lock = field(default_factory=threading.Lock)
    result: T | None = None


class PerTensor(Generic[T]):
    """Goes by the tensor object, which the copies of a model share. A failure is not remembered."""

    def __init__(self, work: Callable[[ir.TensorProtocol], T]) -> None:
        self._work = work
        self._lock = threading.Lock()
        self._entries: dict[int, _Entry[T]] = {}

    def __call__(self, tensor: ir.TensorProtocol) -> T:
        with self._lock:
            entry = self._entries.get(id(tensor))
            if entry is None or entry.tensor() is not tensor:
                entry = self._entries[id(tensor)] = _Entry(weakref.ref(tensor))
        with entry.lock:
            if entry.result is None:
                entry.result = self._work(tensor)
            return entry.result
