"""Reading a model from a file as people have them. See docs/models.md for what is accepted."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir

from seamline.collector import collector_paused
from seamline.errors import InvalidModelError
from seamline.graph import maps
from seamline.graph.mapped import MappedTensor
from seamline.graph.reading import archive, operators, versions, wire
from seamline.graph.reading.outline import declared_values, outline
from seamline.graph.reading.structure import Structure
from seamline.graph.reading.weights import Weights
from seamline.schema.config import PipelineConfig

_UPLOADED = "seamline.uploaded_versions"


@dataclass(frozen=True)
class Versions:
    ir_version: int
    opsets: Mapping[str, int]


def load(path: Path, workspace: Path, config: PipelineConfig, *, neighbours: bool = False) -> ir.Model:
    """The uploaded model: checked, sorted, each node named, and no weight among its inputs.

    Large weights stay in `path` or in `workspace`, so both must outlive the model. With `neighbours`,
    `path` may be a folder, and external data may lie beside it. An upload must never have that.
    """
    source = archive.open_model_files(path, workspace, config, neighbours=neighbours)
    with collector_paused():
        proto, inline_data = wire.parse(source.model, config)
        uploaded = Versions(proto.ir_version, versions.opsets_of(proto.opset_import))
        nodes = outline(proto, config)
        opsets = versions.settle_opsets(proto, nodes)
        weights = Weights(source.beside, config)
        Structure(proto, opsets, weights).settle(inline_data)
        proto.ir_version = versions.loadable_ir_version(proto)
        operators.check_types(proto)
        versions.lower_opset_for_runtime(proto, nodes)
        model = _to_ir(proto)
        model.meta[_UPLOADED] = uploaded
        _attach(model, weights.mapped)
    return model


def uploaded_versions(model: ir.Model) -> Versions:
    """What the file said. Loading may change both numbers to ones that ONNX Runtime accepts."""
    found: Versions = model.meta.get(_UPLOADED, Versions(model.ir_version, model.opset_imports))
    return found


def _to_ir(proto: onnx.ModelProto) -> ir.Model:
    for value in declared_values(proto):
        maps.disguise(value)
    try:
        return ir.from_proto(proto)
    except (ir.serde.SerdeError, ValueError, TypeError) as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InvalidModelError(f"The model cannot be read: {str(cause)[:300]}. Export it again.") from None


class _Embedded(ir.serde.TensorProtoTensor):
    """The base class reads these from the proto on each use, and a graph has thousands of constants."""

    @functools.cached_property
    def shape(self) -> ir.Shape:  # type: ignore[override]
        return super().shape

    @functools.cached_property
    def dtype(self) -> ir.DataType:  # type: ignore[override]
        return super().dtype


def _attach(model: ir.Model, mapped: Sequence[MappedTensor]) -> None:
    """Put each mapped tensor in the place of the placeholder that holds its index."""

    def real(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if type(tensor) is ir.serde.TensorProtoTensor:
            return _Embedded(tensor.raw)
        return mapped[int(str(tensor.location))] if isinstance(tensor, ir.ExternalTensor) else tensor

    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    holders = [function.attributes for function in model.functions.values()]
    while graphs or holders:
        if graphs:
            graph = graphs.pop()
            for value in graph.initializers.values():
                value.const_value = real(value.const_value) if value.const_value else None
            holders += [node.attributes for node in graph if node.attributes]
            continue
        attributes = holders.pop()
        for name, attribute in list(attributes.data.items()):
            if attribute.value is None:
                continue
            if attribute.type == ir.AttributeType.TENSOR:
                attributes[name] = ir.Attr(name, attribute.type, real(attribute.value))
            elif attribute.type == ir.AttributeType.TENSORS:
                attributes[name] = ir.AttrTensors(name, [real(tensor) for tensor in attribute.value])
            elif attribute.type == ir.AttributeType.GRAPH:
                graphs.append(attribute.value)
            elif attribute.type == ir.AttributeType.GRAPHS:
                graphs += attribute.value
