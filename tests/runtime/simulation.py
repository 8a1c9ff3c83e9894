"""A GPU, simulated on a CPU, to test what the runtime asks of it.

It is strict where a real GPU is silently wrong. A stream's work runs only when something waits for it, so
a missing wait reads stale memory. Memory must be allocated and large enough, pinned memory is read late,
and a graph replays the addresses and shapes of its capture.
"""

import ctypes
import functools
import itertools
import math
import threading
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

import numpy as np

from seamline.nvidia.cuda import DEFAULT_STREAM
from seamline.runtime import dlpack
from seamline.schema.device import Device
from tests.runtime.simulated_engines import SimulatedEngines

DEVICE = Device(name="Simulated GPU", capability="sm89", memory_bytes=2**30, driver="13.0")
# Between the starts of two allocations.
_SPACING = 2**40


def locked(method):
    @functools.wraps(method)
    def call(self, *arguments):
        with self.lock:
            return method(self, *arguments)

    return call


class SimulatedGpu:
    def __init__(self, count=1):
        self.lock = threading.RLock()
        self.memory, self.pinned, self.calls = {}, {}, Counter()
        self.downloaded_bytes = self.uploaded_bytes = 0
        self.capturable = True
        self.count, self.opened = count, set()
        self.engines = SimulatedEngines(self)
        self._queues, self._done, self._recordings = defaultdict(deque), Counter(), {}
        self._numbers = itertools.count(3)

    def install(self, monkeypatch, trt):
        monkeypatch.setattr("seamline.runtime.session.Gpu", self.open)
        monkeypatch.setattr("seamline.runtime.timing.Gpu", self.open)
        monkeypatch.setattr("seamline.runtime.onnx_part._has_cuda_provider", lambda: False)
        for module in ("runtime.loading", "runtime.kernel_cache", "pipeline.execution.work"):
            monkeypatch.setattr(f"seamline.{module}.find_device", self.find_device)
        runtime = SimpleNamespace(deserialize_cuda_engine=self.engines.load)
        monkeypatch.setattr(trt, "Runtime", lambda _: runtime)

    device = DEVICE

    def find_device(self, index=0):
        return self.device if index < self.count else None

    def open(self, index=0):
        self.opened.add(index)
        return _Handle(self, index)

    def new_stream(self):
        return next(self._numbers)

    @locked
    def allocate(self, size):
        assert size > 0
        self.calls["allocate"] += 1
        address = next(self._numbers) * _SPACING
        self.memory[address] = np.full(size, 0xFF, np.uint8)
        return address

    @locked
    def free(self, address):
        for stream in list(self._queues):
            self.run(stream)
        del self.memory[address]

    def view(self, address, shape, dtype):
        offset, size = address % _SPACING, math.prod(shape) * np.dtype(dtype).itemsize
        return self.memory[address - offset][offset : offset + size].view(dtype).reshape(shape)

    @locked
    def enqueue(self, stream, work):
        self._recordings.get(stream, self._queues[stream]).append(work)

    @locked
    def position(self, stream):
        return self._done[stream] + len(self._queues[stream])

    @locked
    def run(self, stream, until=math.inf):
        while self._queues[stream] and self._done[stream] < until:
            self._done[stream] += 1
            self._queues[stream].popleft()()

    @locked
    def record(self, stream, enqueue):
        assert stream != DEFAULT_STREAM
        self.calls["capture"] += 1
        graph = self._recordings[stream] = []
        enqueued = enqueue()
        del self._recordings[stream]
        return graph if enqueued and self.capturable else None

    def tensor(self, array, stream=DEFAULT_STREAM, index=0, offset=0):
        """Another library's tensor, which `stream` has yet to write."""
        address = self.allocate(array.nbytes + offset + 1) + offset
        self.enqueue(stream, lambda: np.copyto(self.view(address, array.shape, array.dtype), array))
        return _Foreign(self, dlpack.Described(address, array.shape, array.dtype, None), stream, index)

    def fetch(self, tensor, stream=DEFAULT_STREAM):
        """What another library would read through DLPack, on its own stream."""
        capsule = tensor.__dlpack__(stream=stream)
        address, shape, dtype, _ = dlpack.describe(capsule)
        self.run(stream)
        return self.view(address, shape, dtype).copy()


class _Foreign:
    def __init__(self, gpu, described, stream, index):
        self._gpu, self._described, self._stream, self._index = gpu, described, stream, index
        self.address = described.address

    def __dlpack_device__(self):
        return dlpack.CUDA, self._index

    def __dlpack__(self, stream):
        _Event(self._gpu, self._stream).precede(stream)
        return dlpack.device_capsule(self._described, self._index, self)


class _Event:
    def __init__(self, gpu, stream):
        self._gpu = gpu
        self.record(stream)

    def record(self, stream):
        self._mark = (stream, self._gpu.position(stream))

    def precede(self, stream):
        self._gpu.enqueue(stream, functools.partial(self._gpu.run, *self._mark))

    def wait(self):
        self._gpu.run(*self._mark)


class _Handle:
    """Stands for `seamline.nvidia.cuda.Gpu`."""

    def __init__(self, gpu, index):
        self._gpu, self.index, self.lock = gpu, index, gpu.lock
        self.stream = self.own_stream = gpu.new_stream()
        self.allocate, self.free = gpu.allocate, gpu.free

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def close(self):
        self._gpu.run(self.own_stream)

    def free_bytes(self):
        return DEVICE.memory_bytes - sum(block.size for block in self._gpu.memory.values())

    def allocate_pinned(self, size):
        memory = ctypes.create_string_buffer(size)
        self._gpu.pinned[ctypes.addressof(memory)] = memory
        return memory

    def free_pinned(self, memory):
        del self._gpu.pinned[ctypes.addressof(memory)]

    @locked
    def upload(self, address, array):
        assert array.flags.c_contiguous
        gpu = self._gpu
        gpu.calls["upload"] += 1
        gpu.uploaded_bytes += array.nbytes
        source = array if array.ctypes.data in gpu.pinned else array.copy()
        gpu.enqueue(self.stream, lambda: np.copyto(gpu.view(address, source.shape, source.dtype), source))

    @locked
    def download(self, array, address):
        self._gpu.calls["download"] += 1
        self._gpu.enqueue(self.stream, lambda: self.read(array, address))

    @locked
    def read(self, array, address):
        self._gpu.downloaded_bytes += array.nbytes
        array[...] = self._gpu.view(address, array.shape, array.dtype)

    @locked
    def copy(self, target, source, size):
        gpu = self._gpu
        gpu.calls["copy"] += 1
        if size:
            gpu.enqueue(
                self.stream, lambda: np.copyto(*(gpu.view(a, [size], "u1") for a in (target, source)))
            )

    def wait(self):
        self._gpu.run(self.stream)

    def event(self, stream):
        return _Event(self._gpu, stream)

    def capture(self, enqueue):
        return self._gpu.record(self.stream, enqueue)

    @locked
    def replay(self, graph):
        assert graph, "this graph was discarded"
        self._gpu.calls["replay"] += 1
        for work in graph:
            self._gpu.enqueue(self.stream, work)

    def discard(self, graph):
        graph.clear()
