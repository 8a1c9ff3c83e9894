"""One serialised TensorProto, as ONNX's test data keeps an input."""

from __future__ import annotations

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from seamline.errors import InvalidDatasetError


def read(data: bytes, what: str) -> tuple[str, np.ndarray]:
    """The tensor's name, which may be empty, and its values."""
    refusal = InvalidDatasetError(
        f"{what} is cut off, or is no ONNX tensor. A sequence, a map or an optional cannot be a sample. "
        "Save a tensor with onnx.save_tensor."
    )
    try:
        tensor = onnx.TensorProto.FromString(data)
    except DecodeError:
        raise refusal from None
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise InvalidDatasetError(f"{what} keeps its data in another file, which is never read. Embed it.")
    # Protobuf parses any message as any other. A sequence's tensors land in `segment` or in no field.
    foreign = tensor.HasField("segment") or len(UnknownFieldSet(tensor)) > 0
    if foreign or not isinstance(tensor.name, str) or min(tensor.dims, default=0) < 0:
        raise refusal
    try:
        return tensor.name, np.array(onnx.numpy_helper.to_array(tensor))
    except (TypeError, KeyError):
        raise refusal from None
