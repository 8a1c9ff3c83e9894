"""A GPU and TensorRT's runtime, simulated on a CPU, to test what the runtime asks of them.

It is strict where a real GPU is silently wrong: work runs only when it is waited for, memory must be
allocated and large enough, and a graph replays the addresses and shapes of its capture. Engines are
computed by ONNX Runtime from the file that they were built from. It proves nothing about TensorRT itself.
"""

import ctypes
import hashlib
import math
from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime

from seamline.backends.tensorrt.network import Network
from seamline.backends.tensorrt.scalars import lift_scalars
from seamline.nvidia.library import DTYPES
from seamline.schema.device import Device

DEVICE = Device(name="Simulated GPU", capability="sm89", memory_bytes=2**30, driver="13.0")


class SimulatedGpu:
    stream = 1

    def __init__(self):
        self.memory, self.calls = {}, Counter()
        self.capturable = True
        # Outputs whose shapes are to be known only once they are computed.
        self.data_dependent = set()
        self._sources, self._queue, self._recording, self._next = {}, [], None, 4096

    def install(self, monkeypatch, trt):
        monkeypatch.setattr("seamline.runtime.session.Gpu", lambda: self)
        monkeypatch.setattr("seamline.runtime.timing.Gpu", lambda: self)
        monkeypatch.setattr("seamline.runtime.onnx_part._has_cuda_provider", lambda: False)
        for module in ("runtime.loading", "pipeline.checks.gpu_process"):
            monkeypatch.setattr(f"seamline.{module}.find_device", lambda: DEVICE)
        monkeypatch.setattr(trt, "Runtime", lambda _: SimpleNamespace(deserialize_cuda_engine=self._load))

    def register(self, engine, source, partition, lifted=False):
        self._sources[hashlib.sha256(engine.read_bytes()).digest()] = (source, partition, lifted)

    def _load(self, content):
        found = self._sources.get(hashlib.sha256(content).digest())
        return found and _Engine(self, *found)

    def activate(self):
        pass

    def close(self):
        self.wait()

    def free_bytes(self):
        return DEVICE.memory_bytes - sum(block.size for block in self.memory.values())

    def allocate(self, size):
        assert size > 0
        assert self._recording is None
        self.calls["allocate"] += 1
        self._next += 4096
        self.memory[self._next] = np.full(size, 0xFF, np.uint8)
        return self._next

    def free(self, address):
        self.wait()
        del self.memory[address]

    def view(self, address, shape, dtype):
        return self.memory[address][: math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape)

    def upload(self, address, array):
        assert array.flags.c_contiguous
        self.calls["upload"] += 1
        staged = array.copy()
        self.enqueue(lambda: np.copyto(self.view(address, staged.shape, staged.dtype), staged))

    def download(self, array, address):
        self.calls["download"] += 1
        self.wait()
        array[...] = self.view(address, array.shape, array.dtype)

    def enqueue(self, work):
        (self._queue if self._recording is None else self._recording).append(work)

    def wait(self):
        assert self._recording is None
        while self._queue:
            self._queue.pop(0)()

    def capture(self, enqueue):
        self.calls["capture"] += 1
        self._recording = graph = []
        enqueued = enqueue()
        self._recording = None
        return graph if enqueued and self.capturable else None

    def replay(self, graph):
        assert graph, "this graph was discarded"
        self.calls["replay"] += 1
        self._queue.extend(graph)

    def discard(self, graph):
        graph.clear()


class _Engine:
    def __init__(self, gpu, source, partition, lifted):
        content = lift_scalars(source) if lifted else source.read_bytes()
        self.gpu, self.partition = gpu, partition
        self.network = Network("tensorrt-rtx", ())
        assert not self.network.read(source, content)
        self.tensors = {tensor.name: tensor for tensor in (*self.network.inputs, *self.network.outputs)}
        self.num_io_tensors = len(self.tensors)
        self.session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        kinds = {v.name: v.type.tensor_type.elem_type for v in onnx.load_from_string(content).graph.input}
        self.declared = {name: onnx.helper.tensor_dtype_to_np_dtype(kind) for name, kind in kinds.items()}

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_shape(self, name):
        return self.tensors[name].shape

    def get_tensor_dtype(self, name):
        return self.tensors[name].dtype

    def get_tensor_location(self, name):
        locations = self.network.library.trt.TensorLocation
        return locations.HOST if self.on_host(name) else locations.DEVICE

    def create_runtime_config(self):
        return SimpleNamespace()

    def create_execution_context(self, config=None):
        return _Context(self)

    def on_host(self, name):
        return name in self.declared and self.tensors[name].is_shape_tensor

    def dtype(self, name):
        return np.dtype(DTYPES[self.tensors[name].dtype.name])

    def compute(self, feeds):
        names = [tensor.name for tensor in self.network.outputs]
        results = self.session.run(names, {name: a.astype(self.declared[name]) for name, a in feeds.items()})
        return {name: result.astype(self.dtype(name)) for name, result in zip(names, results, strict=True)}


class _Context:
    def __init__(self, engine):
        self._engine, self._gpu = engine, engine.gpu
        self._shapes = {name: tuple(tensor.shape) for name, tensor in engine.tensors.items()}
        self._addresses, self._allocators, self._profile = {}, {}, 0

    def set_optimization_profile_async(self, index, stream):
        self._gpu.calls[f"profile {index}"] += 1
        self._profile = index
        return True

    def set_input_shape(self, name, shape):
        self._gpu.calls["set_input_shape"] += 1
        self._shapes[name] = shape
        bounds = next(t for t in self._engine.partition.inputs if t.name == name).all_profiles[self._profile]
        return all(low <= size <= high for low, size, high in zip(bounds.min, shape, bounds.max, strict=True))

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return address != 0

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator
        return True

    def get_tensor_shape(self, name):
        return (-1,) * len(self._shapes[name]) if name in self._gpu.data_dependent else self._shapes[name]

    def _host_inputs(self):
        def read(name):
            dtype, shape = self._engine.dtype(name), self._shapes[name]
            content = ctypes.string_at(self._addresses[name], dtype.itemsize * math.prod(shape))
            return np.frombuffer(content, dtype).reshape(shape)

        return {name: read(name) for name in self._engine.declared if self._engine.on_host(name)}

    def infer_shapes(self):
        ones = {name: np.ones(self._shapes[name]) for name in self._engine.declared}
        try:
            results = self._engine.compute(ones | self._host_inputs())
        except Exception as error:
            raise RuntimeError from error
        self._shapes |= {name: result.shape for name, result in results.items()}
        return []

    def execute_async_v3(self, stream):
        engine, gpu = self._engine, self._gpu
        gpu.calls["enqueue"] += 1
        shapes, addresses, on_host = dict(self._shapes), dict(self._addresses), self._host_inputs()

        def work():
            on_device = engine.declared.keys() - on_host
            feeds = {name: gpu.view(addresses[name], shapes[name], engine.dtype(name)) for name in on_device}
            for name, result in engine.compute(feeds | on_host).items():
                if allocator := self._allocators.get(name):
                    addresses[name] = allocator.reallocate_output_async(name, 0, result.nbytes, 256, stream)
                    allocator.notify_shape(name, result.shape)
                target = gpu.view(addresses[name], result.shape, result.dtype)
                assert addresses[name] not in (addresses[other] for other in on_device)
                target[...] = result

        gpu.enqueue(work)
        if self._allocators:
            gpu.wait()
        return True
