"""Running one partition's ONNX file in ONNX Runtime."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import io
from typing import Any

import numpy as np
import onnxruntime

from seamline.errors import ExecutionError, SeamlineError
from seamline.runtime.program import Program
from seamline.runtime.tensors import OnDevice, Tensors
from seamline.schema.manifest import Partition

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

_FATAL_ONLY = 4
_NUMBERS: dict[str, np.dtype[Any]] = {
    "tensor(float)": np.dtype("float32"),
    "tensor(double)": np.dtype("float64"),
} | {
    f"tensor({name})": np.dtype(name)
    for name in ("float16", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
}


class OnnxPart:
    def __init__(self, program: Program, partition: Partition, on_gpu: bool) -> None:
        self._id = partition.id
        options = onnxruntime.SessionOptions()
        # Errors arrive as exceptions.
        options.log_severity_level = _FATAL_ONLY
        # Each session has its own threads, and those of the last step would spin through the next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        providers: list[Any] = [CPU]
        if on_gpu and _has_cuda_provider():
            providers.insert(0, (CUDA, {"use_tf32": str(int(program.tf32))}))
        try:
            for library in program.custom_op_libraries:
                options.register_custom_ops_library(str(library))
            self._session = onnxruntime.InferenceSession(
                program.files[partition.onnx or ""], options, providers
            )
        except Exception as error:
            raise ExecutionError(
                f"ONNX Runtime cannot load {partition.id}: {error} "
                "If the model has custom operators, name their libraries."
            ) from None
        self.provider: str = self._session.get_providers()[0]
        inputs, outputs = self._session.get_inputs(), self._session.get_outputs()
        self._inputs = [value.name for value in inputs]
        self._outputs = list(dict.fromkeys(value.name for value in outputs))
        self._bindable = self.provider == CUDA and all(
            value.type in _NUMBERS for value in (*inputs, *outputs)
        )
        self._exotic_inputs = {value.name for value in inputs if _is_exotic(value.type)}
        self._exotic_outputs = any(_is_exotic(value.type) for value in outputs)

    def run(self, tensors: Tensors) -> None:
        try:
            results = self._run_on_device(tensors) if self._bindable else self._run_on_host(tensors)
        except SeamlineError:
            raise
        except Exception as error:
            # ONNX Runtime's exceptions have no base of their own.
            raise ExecutionError(f"ONNX Runtime failed in {self._id}: {error}") from None
        for name, result in zip(self._outputs, results, strict=True):
            tensors.put(name, result)

    def _run_on_host(self, tensors: Tensors) -> list[Any]:
        feeds = {name: value for name in self._inputs if (value := tensors.on_host(name)) is not None}
        if self._exotic_outputs:
            wrapped = {name: _wrap(value) for name, value in feeds.items()}
            return [_unwrap(value) for value in self._session.run_with_ort_values(self._outputs, wrapped)]
        feeds |= {name: _wrap(feeds[name]) for name in self._exotic_inputs}
        return list(self._session.run(self._outputs, feeds))

    def _run_on_device(self, tensors: Tensors) -> list[Any]:
        # ONNX Runtime has a stream of its own, and waits for it before it returns.
        tensors.buffers.gpu.wait()
        binding = self._session.io_binding()
        for name in self._inputs:
            value = tensors.anywhere(name)
            if isinstance(value, OnDevice) and value.address:
                binding.bind_input(name, "cuda", 0, value.dtype.type, value.shape, value.address)
            else:
                binding.bind_cpu_input(name, tensors.on_host(name))
        for name in self._outputs:
            binding.bind_output(name, "cuda", 0)
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return [
            OnDevice(value.data_ptr(), tuple(value.shape()), _NUMBERS[value.data_type()], owner=value)
            if value.device_name() == "cuda"
            else value.numpy().copy()
            for value in binding.get_outputs()
        ]


@functools.cache
def _has_cuda_provider() -> bool:
    if CUDA not in onnxruntime.get_available_providers():
        return False
    # It finds the CUDA libraries that pip installed, and prints those that it misses. Without them a
    # session falls back to the CPU, which `provider` then shows.
    with contextlib.redirect_stdout(io.StringIO()):
        onnxruntime.preload_dlls()
    return True


def _is_exotic(kind: str) -> bool:
    """Like bfloat16 or int4, which ONNX Runtime's Python API does not convert."""
    return kind.startswith("tensor(") and kind not in _NUMBERS and kind != "tensor(string)"


def _wrap(array: Any) -> Any:
    from onnx import numpy_helper

    proto = numpy_helper.from_array(array)
    # Packed types fill only the start of the buffer, but its shape must be the tensor's.
    content = np.frombuffer(bytearray(proto.raw_data.ljust(array.nbytes, b"\0")), f"u{array.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
        content.reshape(array.shape), proto.data_type
    )


def _unwrap(value: Any) -> Any:
    from onnx import TensorProto, numpy_helper

    if not _is_exotic(value.data_type()):
        return value.numpy().copy()
    content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(
        TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=content)
    )
