"""Executing one TensorRT engine."""

from __future__ import annotations

import logging
import math
import mmap
from collections.abc import Iterable
from typing import Any

import numpy as np

from seamline.errors import ExecutionError
from seamline.nvidia.library import DTYPES, errors_of, load_library
from seamline.runtime.feeds import numpy_dtype
from seamline.runtime.program import Program
from seamline.runtime.replay import Launch, ReplayPolicy
from seamline.runtime.tensors import Buffers, OnDevice, Tensors
from seamline.schema.manifest import Partition
from seamline.schema.tensor import Tensor

logger = logging.getLogger("seamline.runtime.tensorrt")

_PACKED = ("INT4", "FP4")
_MESSAGES_REMEMBERED = 100


class _Port:
    """An input or output of an engine."""

    def __init__(self, trt: Any, engine: Any, tensor: Tensor) -> None:
        self.name = tensor.name
        self.scalar = tensor.shape == ()
        self.shape = tuple(engine.get_tensor_shape(self.name))
        kind = engine.get_tensor_dtype(self.name).name
        if kind in _PACKED or kind not in DTYPES:
            raise ExecutionError(f"The runtime cannot pass '{self.name}', of type {kind}, to an engine.")
        self.dtype = np.dtype(numpy_dtype(DTYPES[kind]))
        self.declared = numpy_dtype(tensor.dtype) or self.dtype
        # TensorRT reads and writes the tensors that set shapes on the host. Their own shapes are fixed.
        on_host = engine.get_tensor_location(self.name) == trt.TensorLocation.HOST
        self.host = np.zeros(self.shape, self.dtype) if on_host else None


class Engine:
    def __init__(self, program: Program, partition: Partition, buffers: Buffers) -> None:
        library = load_library(partition.executor, program.tensorrt_plugins)
        self._library, self._buffers, self._gpu, self._id = library, buffers, buffers.gpu, partition.id
        trt = library.trt
        self._told: set[str] = set()
        self._tell_log()
        self._runtime = trt.Runtime(library.logger)
        if program.version_compatible:
            self._runtime.engine_host_code_allowed = True
        path = program.files[partition.engine or ""]
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as content:
            engine = self._engine = self._runtime.deserialize_cuda_engine(content)
        self._require(engine is not None, "did not load")

        names = {engine.get_tensor_name(index) for index in range(engine.num_io_tensors)}
        # An engine may have dropped an input that it does not need.
        self._inputs = [_Port(trt, engine, tensor) for tensor in partition.inputs if tensor.name in names]
        missing = [tensor.name for tensor in partition.outputs if tensor.name not in names]
        self._require(not missing, f"lacks the outputs {missing}")
        self._outputs = [_Port(trt, engine, tensor) for tensor in partition.outputs]

        if library.edition.captures_itself:
            self._config = engine.create_runtime_config()
            self._config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
            self._context = engine.create_execution_context(self._config)
        else:
            self._context = engine.create_execution_context()
        self._require(self._context is not None, "could not start")

        self._has_host_ports = any(port.host is not None for port in (*self._inputs, *self._outputs))
        self._policy = ReplayPolicy(not library.edition.captures_itself and not self._has_host_ports)
        self._graph: Any = None
        self._profile = 0
        self._allocator = _allocator(trt, buffers)
        # What the context was last told, so that an unchanged call tells it nothing.
        self._bound_inputs: object = None
        self._bound_outputs: object = None
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._sizes: dict[str, int] = {}
        self._allocated: set[str] = set()
        self._tell_log()

    def close(self) -> None:
        self._forget_graph()
        # In this order: each must outlive what was made from it.
        self._context = self._config = self._engine = self._runtime = None
        self._tell_log()

    def run(self, tensors: Tensors, profile: int) -> None:
        inputs = (profile, [self._place(port, tensors) for port in self._inputs])
        if inputs != self._bound_inputs:
            self._bound_inputs = self._bound_outputs = None
            self._bind_inputs(*inputs)
            self._bound_inputs = inputs
        outputs = {name: self._buffers.reserve(name, size) for name, size in self._sizes.items()}
        if outputs != self._bound_outputs:
            self._forget_graph()
            for name, address in outputs.items():
                self._require(self._context.set_tensor_address(name, address), f"refused '{name}'")
            self._bound_outputs = outputs
        self._launch()
        if self._has_host_ports:
            self._gpu.wait()
        for port in self._outputs:
            self._collect(port, outputs, tensors)
        self._tell_log()

    def _place(self, port: _Port, tensors: Tensors) -> tuple[int, tuple[int, ...], bytes]:
        if port.host is None:
            value = tensors.on_device(port.name, port.dtype)
            return value.address, value.shape, b""
        port.host[...] = tensors.on_host(port.name)
        return port.host.ctypes.data, port.shape, port.host.tobytes()

    def _bind_inputs(self, profile: int, places: list[tuple[int, tuple[int, ...], bytes]]) -> None:
        context = self._context
        self._forget_graph()
        if profile != self._profile:
            self._require(
                context.set_optimization_profile_async(profile, self._gpu.stream), "lacks a profile"
            )
            self._profile = profile
        for port, (address, shape, _) in zip(self._inputs, places, strict=True):
            if -1 in port.shape:
                self._require(
                    context.set_input_shape(port.name, shape), f"refused the shape of '{port.name}'"
                )
            self._require(context.set_tensor_address(port.name, address), f"refused '{port.name}'")
        for port in self._outputs:
            if port.host is not None:
                self._require(
                    context.set_tensor_address(port.name, port.host.ctypes.data), "refused an output"
                )
        try:
            unset = context.infer_shapes()
        except RuntimeError:
            raise self._failure("refused these shapes") from None
        self._require(not unset, f"was not given {unset}")
        self._sizes = {}
        for port in self._outputs:
            if port.host is None and port.name not in self._allocated:
                self._size(port)

    def _size(self, port: _Port) -> None:
        shape = self._shapes[port.name] = tuple(self._context.get_tensor_shape(port.name))
        if -1 not in shape:
            self._sizes[port.name] = math.prod(shape) * port.dtype.itemsize
            return
        # The size depends on data, so TensorRT asks for memory while it runs, which no graph can replay.
        self._require(self._context.set_output_allocator(port.name, self._allocator), "refused an allocator")
        self._allocated.add(port.name)
        self._policy.disable()

    def _launch(self) -> None:
        launch = self._policy.next()
        if launch is Launch.CAPTURE:
            self._graph = self._gpu.capture(self._enqueue)
            if self._graph is None:
                # Loops and conditions wait for the GPU, which a capture forbids. Its errors are expected.
                self._policy.disable()
                self._take_errors()
        if self._graph is not None:
            self._gpu.replay(self._graph)
        else:
            self._require(self._enqueue(), "failed")

    def _enqueue(self) -> bool:
        return bool(self._context.execute_async_v3(self._gpu.stream))

    def _collect(self, port: _Port, addresses: dict[str, int], tensors: Tensors) -> None:
        name = port.name
        if port.host is not None:
            tensors.put(name, port.host.astype(port.declared).reshape(() if port.scalar else port.shape))
            return
        if name in addresses:
            address, shape = addresses[name], self._shapes[name]
        else:
            address, shape = self._buffers.reserve(name, 0), self._allocator.shapes.pop(name)
        tensors.put(name, OnDevice(address, () if port.scalar else shape, port.dtype))
        if port.dtype != port.declared:
            widened = tensors.on_host(name).astype(port.declared)
            tensors.drop([name])
            tensors.put(name, widened)

    def _forget_graph(self) -> None:
        self._policy.changed()
        if self._graph is not None:
            self._gpu.discard(self._graph)
            self._graph = None

    def _require(self, succeeded: bool, otherwise: str) -> None:
        if not succeeded:
            raise self._failure(otherwise)

    def _failure(self, what: str) -> ExecutionError:
        return ExecutionError(f"The engine of {self._id} {what}. {self._take_errors()}".strip())

    def _take_errors(self) -> str:
        logged = self._library.take_log()
        self._tell(each.text for each in logged if not each.is_error)
        return errors_of(logged)

    def _tell_log(self) -> None:
        if logged := self._library.take_log():
            self._tell(each.text for each in logged)

    def _tell(self, messages: Iterable[str]) -> None:
        """TensorRT may say the same on every call, and the log gets it once."""
        if len(self._told) > _MESSAGES_REMEMBERED:
            self._told.clear()
        for message in messages:
            if message not in self._told:
                self._told.add(message)
                logger.warning("TensorRT warned about the engine of %s: %s", self._id, message)


def _allocator(trt: Any, buffers: Buffers) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.shapes: dict[str, tuple[int, ...]] = {}

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            try:
                return buffers.reserve(name, size)
            except ExecutionError:
                # A null address makes TensorRT fail the run; an exception cannot cross it.
                return 0

        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()
