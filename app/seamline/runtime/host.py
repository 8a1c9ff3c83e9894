"""An ONNX Runtime session that takes and gives NumPy arrays of every ONNX type."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from seamline.errors import ExecutionError
from seamline.runtime.saturation import without_saturation

CPU = "CPUExecutionProvider"
FAULTY_OPTIMISERS = (
    # Between Q/DQ with FP16 scales, it divides the bias by their product in FP16, which overflows.
    "WeightBiasQuantization",
    # It crashes the process on some MatMuls behind a Transpose and a Cast, which FP16 brings in on a CPU.
    "MatmulTransposeFusion",
)

_FATAL_ONLY = 4
_PLAIN = ("float16", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
NUMBERS: dict[str, np.dtype[Any]] = {
    "tensor(float)": np.dtype("float32"),
    "tensor(double)": np.dtype("float64"),
    **{f"tensor({name})": np.dtype(name) for name in _PLAIN},
}


class HostSession:
    """Raises `ExecutionError` with ONNX Runtime's own words; its exceptions have no base of their own."""

    def __init__(
        self,
        path: Path,
        libraries: Sequence[Path] = (),
        *,
        providers: Sequence[Any] = (CPU,),
        options: onnxruntime.SessionOptions | None = None,
    ) -> None:
        options = options or onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # Each session has its own threads, and those of the last step would spin through the next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # By default, a MatMul that is fused with its weight's DequantizeLinear rounds its input to 8 bits.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        try:
            for library in libraries:
                options.register_custom_ops_library(str(library))
            model = without_saturation(path, options)
            self.session = onnxruntime.InferenceSession(
                model, options, list(providers), enable_fallback=False, disabled_optimizers=FAULTY_OPTIMISERS
            )
        except Exception as error:
            raise ExecutionError(str(error)) from None
        inputs, outputs = self.session.get_inputs(), self.session.get_outputs()
        self.inputs: list[str] = [value.name for value in inputs]
        self.outputs: list[str] = list(dict.fromkeys(value.name for value in outputs))
        self._exotic_inputs = {value.name for value in inputs if _is_exotic(value.type)}
        self._exotic_outputs = any(_is_exotic(value.type) for value in outputs)

    def run(
        self, tensors: Mapping[str, Any], options: onnxruntime.RunOptions | None = None
    ) -> dict[str, Any]:
        """Takes what it needs from `tensors`. An optional input may be absent or None."""
        feeds = {name: value for name in self.inputs if (value := tensors.get(name)) is not None}
        try:
            if self._exotic_outputs:
                wrapped = {name: _wrap(value) for name, value in feeds.items()}
                results = map(_unwrap, self.session.run_with_ort_values(self.outputs, wrapped, options))
            else:
                feeds |= {name: _wrap(feeds[name]) for name in self._exotic_inputs}
                results = self.session.run(self.outputs, feeds, options)
            return dict(zip(self.outputs, results, strict=True))
        except Exception as error:
            raise ExecutionError(str(error)) from None


def _is_exotic(kind: str) -> bool:
    """Like bfloat16 or int4, which ONNX Runtime's Python API does not convert."""
    return kind.startswith("tensor(") and kind not in NUMBERS and kind != "tensor(string)"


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
