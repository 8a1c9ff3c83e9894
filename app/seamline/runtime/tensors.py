"""The tensors of one call. Each moves between host and device only when a step needs it there."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from seamline.nvidia.cuda import Gpu

# Also the smallest buffer: TensorRT wants an address even for an empty tensor.
_ALIGNMENT = 512


class OnDevice(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    # Keeps memory alive that is not one of our buffers.
    owner: object = None


class Buffers:
    """Device memory that outlives a call. A buffer only grows, so addresses settle and graphs replay."""

    def __init__(self, gpu: Gpu, plan: Mapping[str, int]) -> None:
        self.gpu = gpu
        self._plan = plan
        self._held: dict[int, tuple[int, int]] = {}

    def reserve(self, name: str, size: int) -> int:
        """The address of at least `size` bytes for a tensor. What was there may be lost."""
        number = self._plan[name]
        address, capacity = self._held.get(number, (0, -1))
        if size > capacity:
            if self._held.pop(number, None):
                self.gpu.free(address)
            # Growing by half keeps a sequence that gains one token a call from allocating on each.
            capacity = (max(size, capacity * 3 // 2) // _ALIGNMENT + 1) * _ALIGNMENT
            address = self.gpu.allocate(capacity)
            self._held[number] = (address, capacity)
        return address

    def close(self) -> None:
        while self._held:
            self.gpu.free(self._held.popitem()[1][0])


class Tensors:
    def __init__(self, feeds: Mapping[str, Any], buffers: Buffers | None) -> None:
        self._host = dict(feeds)
        self._device: dict[str, OnDevice] = {}
        self._buffers = buffers

    @property
    def buffers(self) -> Buffers:
        assert self._buffers is not None, "only steps on a GPU ask"
        return self._buffers

    def put(self, name: str, value: Any) -> None:
        (self._device if isinstance(value, OnDevice) else self._host)[name] = value

    def drop(self, names: Iterable[str]) -> None:
        for name in names:
            self._host.pop(name, None)
            self._device.pop(name, None)

    def anywhere(self, name: str) -> Any:
        """The value where it already lies, on the device if in both places."""
        return self._device.get(name) or self._host[name]

    def on_host(self, name: str) -> Any:
        if name not in self._host:
            source = self._device[name]
            array = self._host[name] = np.empty(source.shape, source.dtype)
            if array.size:
                self.buffers.gpu.download(array, source.address)
        return self._host[name]

    def on_device(self, name: str, dtype: np.dtype[Any]) -> OnDevice:
        value = self._device.get(name)
        # An engine may take float32 for float64, and ONNX Runtime gives an empty tensor no address.
        if value is None or value.dtype != dtype or not value.address:
            array = np.asarray(self.on_host(name), dtype, order="C")
            value = OnDevice(self.buffers.reserve(name, array.nbytes), array.shape, dtype)
            if array.size:
                self.buffers.gpu.upload(value.address, array)
            if self._host[name].dtype == dtype:
                self._device[name] = value
            else:
                self._device.pop(name, None)
        return value
