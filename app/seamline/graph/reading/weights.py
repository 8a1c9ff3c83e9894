"""Checking each tensor's data, and finding it where it lies outside the model."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto

from seamline.archives.members import listed, relative_name
from seamline.errors import InvalidModelError, LimitError
from seamline.graph.mapped import ByteRange, MappedTensor, SpillFile
from seamline.graph.reading import sniff
from seamline.graph.reading.wire import MAPPED_FROM
from seamline.schema.config import PipelineConfig

_MAX_RANK = 64  # NumPy's.
_MAX_ELEMENTS = 2**56


def data_type(code: int, owner: str) -> ir.DataType:
    try:
        if code:
            return ir.DataType(code)
    except ValueError:
        pass
    raise InvalidModelError(f"{owner} has no known element type (code {code}). Export the model again.")


class Weights:
    """After `settle`, a tensor holds its own data, or its location is an index into `mapped`."""

    def __init__(self, beside: Callable[[str], ByteRange | None], config: PipelineConfig) -> None:
        self.mapped: list[MappedTensor] = []
        self._beside = beside
        self._config = config
        self._files: dict[str, ByteRange | None] = {}
        self._made_bytes = 0
        self._spill: SpillFile | None = None

    def settle(self, tensor: TensorProto, data: ByteRange | None = None) -> None:
        owner = f"The weight {listed([tensor.name])}" if tensor.name else "A constant"
        dtype = data_type(tensor.data_type, owner)
        count = _element_count(list(tensor.dims), owner)
        is_external = tensor.data_location == TensorProto.EXTERNAL
        if dtype == ir.DataType.STRING:
            if is_external or data or tensor.raw_data:
                raise InvalidModelError(f"{owner} holds strings as raw data. Export the model again.")
            _check_length(owner, tensor, len(tensor.string_data), count, "strings")
            return
        size = (count * dtype.bitwidth + 7) // 8
        if is_external:
            data = self._external(tensor, size, owner)
            if data is None:
                return
        if data is not None:
            _check_length(owner, tensor, data.size, size, "bytes")
            self._point_at(tensor, data)
        elif tensor.raw_data or not _typed_values(tensor):
            _check_length(owner, tensor, len(tensor.raw_data), size, "bytes")
            tensor.raw_data = tensor.raw_data
        else:
            tensor.ClearField("raw_data")
            pairs = 2 if dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128) else 1
            wanted = size if dtype.bitwidth in (2, 4) else count * pairs
            _check_length(owner, tensor, _typed_values(tensor), wanted, "values")
            _drop_other_fields(tensor)

    def require_files(self) -> None:
        """Called once all tensors are settled, so that one error names every missing file."""
        if missing := [name for name, span in self._files.items() if span is None]:
            raise InvalidModelError(
                f"The model keeps weights in files that did not come with it: {listed(missing)}. "
                "Send a zip or tar that holds the .onnx file with those files beside it."
            )

    def read(self, tensor: TensorProto) -> ir.TensorProtocol:
        """The data of a settled tensor."""
        self.require_files()
        if tensor.data_location == TensorProto.EXTERNAL:
            return self.mapped[int(tensor.external_data[0].value)]
        return ir.serde.deserialize_tensor(tensor)

    def densify(self, sparse: onnx.SparseTensorProto) -> TensorProto:
        owner = f"The sparse weight {listed([sparse.values.name])}"
        dims = list(sparse.dims)
        count = _element_count(dims, owner)
        self.settle(sparse.values)
        values = self.read(sparse.values).numpy()
        self._spend(count * values.itemsize)
        try:
            dense = (
                np.full(count, b"", object) if values.dtype.kind in "OS" else np.zeros(count, values.dtype)
            )
        except MemoryError:
            raise LimitError(f"{owner} does not fit in memory once dense. Store it in parts.") from None
        if values.size:
            self.settle(sparse.indices)
            dense[_flat_indices(self.read(sparse.indices).numpy(), values, dims, owner)] = values
        tensor = TensorProto(name=sparse.values.name, data_type=sparse.values.data_type, dims=dims)
        if dense.dtype == object:
            tensor.string_data.extend(dense)
        elif dense.nbytes > MAPPED_FROM and ir.DataType(tensor.data_type).bitwidth >= 8:
            self._spill = self._spill or SpillFile()
            self._point_at(tensor, self._spill.keep(dense).span)
        else:
            tensor.raw_data = ir.Tensor(dense).tobytes()
        return tensor

    def _spend(self, size: int) -> None:
        self._made_bytes += size
        if self._made_bytes > self._config.max_unpacked_bytes:
            raise LimitError(
                f"The model's weights come to more than {self._config.max_unpacked_bytes:,} bytes once "
                "unpacked. The service's operator can raise SEAMLINE_MAX_UNPACKED_BYTES."
            )

    def _point_at(self, tensor: TensorProto, data: ByteRange) -> None:
        for field in ("external_data", "data_location", "raw_data"):
            tensor.ClearField(field)
        if data.size <= MAPPED_FROM:
            tensor.raw_data = data.head(data.size)
            return
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=str(len(self.mapped)))
        self.mapped.append(MappedTensor(data, ir.DataType(tensor.data_type), tuple(tensor.dims), tensor.name))

    def _external(self, tensor: TensorProto, size: int, owner: str) -> ByteRange | None:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        name = relative_name(location) if location and isinstance(location, str) else None
        if name is None:
            raise InvalidModelError(
                f"{owner} names the file {listed([location])}, which is absolute or outside the model's "
                "folder, and is never read. Save the model with its external data beside it."
            )
        try:
            offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or size
        except ValueError:
            offset = length = -1
        if not (0 <= offset < 2**63 and 0 <= length < 2**63):
            raise InvalidModelError(f"{owner} has a bad offset or length in its file. Save the model again.")
        _check_length(owner, tensor, length, size, "bytes")
        if name not in self._files:
            self._files[name] = self._beside(name)
            _refuse_stand_in(name, self._files[name])
        file = self._files[name]
        if file is None:
            return None
        if offset + size > file.size:
            raise InvalidModelError(
                f"The weight file {listed([name])} is cut off: it has {file.size:,} bytes, and "
                f"{listed([tensor.name])} ends at {offset + size:,}. Download or copy it again."
            )
        # Many tensors may name the same bytes, and each is written out on its own later.
        self._spend(size)
        return file.part(offset, size)


def _refuse_stand_in(name: str, file: ByteRange | None) -> None:
    head = file.head(sniff.HEAD_BYTES) if file else b""
    if head.lstrip().lower().startswith((b"version https://git-lfs", b"<!doctype html", b"<html")):
        raise InvalidModelError(f"The weight file {listed([name])} is {sniff.other_format(head)}.")


def _element_count(dims: list[int], owner: str) -> int:
    if len(dims) > _MAX_RANK or min(dims, default=0) < 0 or math.prod(filter(None, dims)) > _MAX_ELEMENTS:
        raise InvalidModelError(f"{owner} has the impossible shape {dims[:10]}. Export the model again.")
    return math.prod(dims)


def _typed_values(tensor: TensorProto) -> int:
    return len(getattr(tensor, onnx.helper.tensor_dtype_to_field(tensor.data_type)))


def _drop_other_fields(tensor: TensorProto) -> None:
    """ONNX Runtime reads only the field of the tensor's type, and onnx-ir the first that is set."""
    own = onnx.helper.tensor_dtype_to_field(tensor.data_type)
    for field in ("float_data", "int32_data", "int64_data", "double_data", "uint64_data"):
        if field != own:
            tensor.ClearField(field)


def _check_length(owner: str, tensor: TensorProto, found: int, wanted: int, unit: str) -> None:
    if found != wanted:
        raise InvalidModelError(
            f"{owner} has {found:,} {unit} of data, but its type and its shape {list(tensor.dims)} call for "
            f"{wanted:,}. The file is damaged: export the model again."
        )


def _flat_indices(indices: np.ndarray, values: np.ndarray, dims: list[int], owner: str) -> np.ndarray:
    if indices.dtype.kind in "iu" and values.ndim == 1:
        bounds = [math.prod(dims)] if indices.ndim == 1 else dims
        rows = indices[:, None] if indices.ndim == 1 else indices
        if dims and rows.shape == (values.size, len(bounds)) and ((rows >= 0) & (rows < bounds)).all():
            return np.asarray(np.ravel_multi_index(tuple(rows.astype(np.int64).T), bounds))
    raise InvalidModelError(f"{owner} has indices that do not fit its values or shape. Export it again.")
