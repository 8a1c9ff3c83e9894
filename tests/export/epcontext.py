"""What can be checked of an EPContext model without a GPU."""

import onnx
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented as NoKernel

from seamline.backends.tensorrt.network import parse

CPU = ["CPUExecutionProvider"]


def checked(path, manifest, files):
    """The model, once it is well formed and each EPContext node fits its engine."""
    # Only the provider is missing: a malformed graph fails earlier, with another error.
    with pytest.raises(NoKernel, match="EPContext"):
        onnxruntime.InferenceSession(path, providers=CPU)
    model = onnx.load(path)
    typed = {v.name for v in (*model.graph.value_info, *model.graph.output) if v.type.tensor_type.elem_type}
    for node, partition in _contexts(model, manifest):
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        engine = attributes["ep_cache_context"].decode()
        assert (node.domain, attributes["embed_mode"], "source" in attributes) == ("com.microsoft", 0, False)
        assert ".." not in engine
        assert not engine.startswith("/")
        assert (path.parent / engine).read_bytes() == files[partition.engine].read_bytes()
        (network,) = parse("tensorrt-rtx", [files[partition.built_from or partition.onnx]], ())
        assert list(node.input) == [tensor.name for tensor in network.inputs]
        assert list(node.output) == [tensor.name for tensor in network.outputs]
        assert typed.issuperset(node.output)
    return model


def run(model, manifest, files, feeds):
    """Runs `model` with each EPContext node calling the graph that its engine was built from."""
    for node, partition in _contexts(model, manifest):
        part = onnx.load(files[partition.onnx])
        weights = [onnx.helper.make_node("Constant", [], [w.name], value=w) for w in part.graph.initializer]
        body = [*weights, *part.graph.node]
        model.functions.append(
            onnx.helper.make_function(
                "engine", partition.id, node.input, node.output, body, part.opset_import
            )
        )
        node.domain, node.op_type = "engine", partition.id
        del node.attribute[:]
        opsets = {entry.domain: entry.version for entry in (*model.opset_import, *part.opset_import)}
        del model.opset_import[:]
        model.opset_import.extend(
            onnx.helper.make_opsetid(*entry) for entry in (opsets | {"engine": 1}).items()
        )
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=CPU).run(None, feeds)


def _contexts(model, manifest):
    partitions = {partition.id: partition for partition in manifest.partitions}
    return [(node, partitions[node.name]) for node in model.graph.node if node.op_type == "EPContext"]
