"""Computing a node whose inputs are all constant. ONNX Runtime does the arithmetic, as in verification."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from seamline.graph.mapped import SpillFile
from seamline.graph.reading.operators import schema
from seamline.graph.simplify.constants import constant_of
from seamline.graph.simplify.subexpressions import SMALL_BYTES, attributes_key, is_pure, tensor_key

_FREE_GROWTH = 256 << 10
"""Beyond this, a result may be only as large as the weights that it replaces."""
_SPILL_FROM = 256 << 10
_QUANTISED_FROM = 16
"""A narrow tensor with more elements is a quantised weight. With fewer it is a zero point or a flag."""
# Their outputs' sizes cannot be inferred, but are at most a small multiple of their inputs'.
_SIZED_BY_DATA = frozenset({"NonZero", "Compress", "Unique"})
# On some CPUs. `runtime/saturation.py` runs them exactly.
_MAY_SATURATE = frozenset({"MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"})
_TYPES = ir.DataType
_NUMPY_TYPES = frozenset(
    {_TYPES.BOOL, _TYPES.FLOAT16, _TYPES.FLOAT, _TYPES.DOUBLE}
    | {dtype for dtype in _TYPES if dtype.is_integer() and dtype.bitwidth >= 8}
)

_Inputs = Sequence[ir.TensorProtocol | None]
_Outputs = list[ir.TensorProtocol] | None


class ConstantFolder:
    def __init__(self, model: ir.Model, max_bytes: int) -> None:
        self._opset = model.opset_imports.get("", 1)
        self._bytes_left = max_bytes
        self._results: dict[Hashable, _Outputs] = {}
        self._sessions: dict[Hashable, Any] = {}
        self._readers: dict[ir.Value, int] = {}
        self._spill: SpillFile | None = None

    def fold(self, node: ir.Node) -> _Outputs:
        """A tensor for each of the node's named outputs, or None if it should stay."""
        inputs = []
        for value in node.inputs:
            inputs.append(constant_of(value))
            if value is not None and inputs[-1] is None:
                return None
        given = [tensor for tensor in inputs if tensor is not None]
        if not given or not is_pure(node) or any(tensor.dtype not in _NUMPY_TYPES for tensor in given):
            return None
        if any(tensor.nbytes > SMALL_BYTES for tensor in given):
            outputs = self._compute(node, inputs)
        else:
            # Exporters repeat the same few bits of shape arithmetic thousands of times.
            key: Hashable = (_operator_key(node), *(tensor_key(t) if t else None for t in inputs))
            if key not in self._results:
                self._results[key] = self._compute(node, inputs)
            outputs = self._results[key]
        size = sum(tensor.nbytes for tensor in outputs or ())
        if outputs is None or size > self._bytes_left:
            return None
        self._bytes_left -= size
        return outputs

    def _compute(self, node: ir.Node, inputs: _Inputs) -> _Outputs:
        if _dequantises(node, inputs) or _may_trap(node, inputs) or node.op_type in _MAY_SATURATE:
            return None
        if node.op_type == "Range":
            # Kernels take a list of one for a scalar, but shape inference refuses it once it is constant.
            inputs = [ir.Tensor(t.numpy().reshape(())) if t and t.size == 1 else t for t in inputs]
        allowed = min(max(_FREE_GROWTH, self._replaced_bytes(node)), self._bytes_left)
        proto = _proto(node)
        try:
            if self._result_bytes(proto, inputs) > allowed:
                return None
            feeds = {
                f"i{n}": np.require(t.numpy(), requirements=["C", "A"]) for n, t in enumerate(inputs) if t
            }
            arrays = self._session(node, proto, inputs).run(None, feeds)
        except Exception:  # A node that cannot be computed stays, and fails where the model is run.
            return None
        if not all(isinstance(a, np.ndarray) and a.dtype.kind in "biuf" for a in arrays):
            return None
        return [self._keep(array) for array in arrays] if sum(a.nbytes for a in arrays) <= allowed else None

    def _replaced_bytes(self, node: ir.Node) -> int:
        """A shared weight counts in part, so that transposing a tied embedding does not double it."""
        total = 0
        for value in dict.fromkeys(node.inputs):
            if value is not None and value.const_value is not None:
                if value not in self._readers:
                    self._readers[value] = len(value.consumers()) + value.is_graph_output()
                total += value.const_value.nbytes // self._readers[value]
        return total

    def _result_bytes(self, proto: onnx.NodeProto, inputs: _Inputs) -> float:
        """Known before anything is allocated, so that an absurd Expand costs nothing."""
        present = {f"i{index}": tensor for index, tensor in enumerate(inputs) if tensor is not None}
        if proto.op_type in _SIZED_BY_DATA:
            return sum(tensor.nbytes for tensor in present.values())
        found = schema("", proto.op_type, self._opset)
        if found is None:
            return math.inf
        types = {name: _type(tensor.dtype, tensor.shape.numpy()) for name, tensor in present.items()}
        data = {
            name: onnx.numpy_helper.from_array(tensor.numpy(), name)
            for name, tensor in present.items()
            if tensor.nbytes <= SMALL_BYTES
        }
        opsets = [onnx.helper.make_opsetid("", self._opset)]
        inferred = onnx.shape_inference.infer_node_outputs(found, proto, types, data, opset_imports=opsets)
        total = 0
        for name in filter(None, proto.output):
            result = inferred[name].tensor_type
            if result.elem_type not in _NUMPY_TYPES or not result.HasField("shape"):
                return math.inf
            if not all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in result.shape.dim):
                return math.inf
            count = math.prod(dim.dim_value for dim in result.shape.dim)
            total += count * _TYPES(result.elem_type).bitwidth // 8
        return total

    def _session(self, node: ir.Node, proto: onnx.NodeProto, inputs: _Inputs) -> Any:
        import onnxruntime

        key: Hashable = (_operator_key(node), *(tensor.dtype if tensor else None for tensor in inputs))
        if key not in self._sessions:
            graph = onnx.GraphProto(name="fold", node=[proto])
            for index, tensor in enumerate(inputs):
                if tensor is not None:
                    graph.input.add(name=f"i{index}", type=_type(tensor.dtype, None))
            graph.output.extend(onnx.ValueInfoProto(name=name) for name in proto.output if name)
            opsets = [onnx.helper.make_opsetid("", self._opset)]
            model = onnx.ModelProto(ir_version=8, graph=graph, opset_import=opsets)
            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.intra_op_num_threads = 1
            options.enable_cpu_mem_arena = False
            options.log_severity_level = 4
            self._sessions[key] = None
            self._sessions[key] = onnxruntime.InferenceSession(
                model.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        return self._sessions[key]

    def _keep(self, array: np.ndarray) -> ir.TensorProtocol:
        if array.nbytes < _SPILL_FROM:
            return ir.Tensor(array.copy())
        self._spill = self._spill or SpillFile()
        return self._spill.keep(array)


def _type(dtype: ir.DataType, shape: Sequence[int] | None) -> onnx.TypeProto:
    return onnx.helper.make_tensor_type_proto(int(dtype), shape)


def _operator_key(node: ir.Node) -> Hashable:
    return node.op_type, attributes_key(node), tuple(bool(value.name) for value in node.outputs)


def _proto(node: ir.Node) -> onnx.NodeProto:
    return onnx.NodeProto(
        op_type=node.op_type,
        input=["" if value is None else f"i{index}" for index, value in enumerate(node.inputs)],
        output=[f"o{index}" if value.name else "" for index, value in enumerate(node.outputs)],
        attribute=[ir.serde.serialize_attribute(attribute) for attribute in node.attributes.values()],
    )


def _dequantises(node: ir.Node, inputs: _Inputs) -> bool:
    source = inputs[0]
    if node.op_type not in ("Cast", "CastLike") or source is None:
        return False
    return source.dtype in (_TYPES.INT8, _TYPES.UINT8) and source.size > _QUANTISED_FROM


def _may_trap(node: ir.Node, inputs: _Inputs) -> bool:
    """The processor ends a process that divides an integer by 0, or the smallest one by -1."""
    if node.op_type not in ("Div", "Mod") or len(inputs) != 2 or inputs[0] is None or inputs[1] is None:
        return False
    top, bottom = inputs[0].numpy(), inputs[1].numpy()
    if top.dtype.kind not in "iu":
        return False
    return not bottom.all() or bool((bottom == -1).any() and (top == np.iinfo(top.dtype).min).any())
