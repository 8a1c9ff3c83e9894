"""One graph from a bundle's parts, with an EPContext node for each engine.

The provider binds an engine's tensors by name, and binds a name that it does not know to input 0 without
a word. So each name at an EPContext node is the engine's own, and must survive ONNX Runtime's optimiser.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from seamline.export.parts import value_of
from seamline.runtime.program import has_engine
from seamline.schema.manifest import Manifest, Partition
from seamline.schema.tensor import Tensor

_DOMAIN = "com.microsoft"
_OPSET, _IR_VERSION = 17, 10


def wraps_engine(partition: Partition) -> bool:
    """An EPContext node needs an input, so an engine without one gives way to its ONNX."""
    return has_engine(partition) and bool(partition.inputs)


def context_node(partition: Partition, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Node:
    # `source` is left out: it would have to be the name under which the user registers the provider.
    attributes: dict[str, int | str] = {
        "embed_mode": 0,
        "ep_cache_context": partition.engine or "",
        "partition_name": partition.id,
    }
    return ir.node("EPContext", inputs, attributes, domain=_DOMAIN, outputs=outputs, name=partition.id)


def model_of(graph: ir.Graph, parts: Sequence[ir.Model]) -> ir.Model:
    for part in parts:
        for domain, version in part.opset_imports.items():
            graph.opset_imports[domain] = max(version, graph.opset_imports.get(domain, 0))
    graph.opset_imports.setdefault("", _OPSET)
    graph.opset_imports.setdefault(_DOMAIN, 1)
    functions = {key: function for part in parts for key, function in part.functions.items()}
    version = max([_IR_VERSION, *(part.ir_version for part in parts)])
    return ir.Model(graph, ir_version=version, producer_name="seamline", functions=list(functions.values()))


def join(manifest: Manifest, files: Mapping[str, Path]) -> ir.Model:
    joiner = _Joiner(manifest)
    parts = []
    for partition in manifest.partitions:
        if wraps_engine(partition):
            joiner.add_engine(partition)
        else:
            parts.append(ir.load(files[partition.onnx or ""]))
            joiner.add_part(partition, parts[-1].graph)
    return model_of(joiner.finish(), parts)


class _Joiner:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._graph = ir.Graph([value_of(t) for t in manifest.inputs], [], nodes=[], name="model")
        self._values = {value.name or "": value for value in self._graph.inputs}
        # What ordinary nodes read in place of an engine's output.
        self._shielded: dict[str, ir.Value] = {}
        engines = [partition for partition in manifest.partitions if wraps_engine(partition)]
        self._engine_inputs = {tensor.name for partition in engines for tensor in partition.inputs}
        self._engine_outputs = {tensor.name for partition in engines for tensor in partition.outputs}
        boundary = {*self._values, *(t.name for partition in manifest.partitions for t in partition.outputs)}
        self._prefix = "inner/"
        while any(name.startswith(self._prefix) for name in boundary):
            self._prefix = f"_{self._prefix}"
        self._numbers = itertools.count()

    def add_engine(self, partition: Partition) -> None:
        outputs = [value_of(tensor) for tensor in partition.outputs]
        self._graph.append(context_node(partition, [self._values[t.name] for t in partition.inputs], outputs))
        self._values |= {value.name or "": value for value in outputs}

    def add_part(self, partition: Partition, part: ir.Graph) -> None:
        inputs = {value.name: value for value in part.inputs}
        outputs = {value.name: value for value in part.outputs}
        weights = list(part.initializers.values())
        nodes = list(part)
        for collection in (part.inputs, part.outputs, part.initializers):
            collection.clear()
        for name in (tensor.name for tensor in partition.inputs):
            inputs[name].replace_all_uses_with(self._readable(name))
        # Parts may repeat each other's nodes and weights, and a subgraph may not shadow a name.
        inner = [*weights]
        for node in part.all_nodes():
            node.name = self._fresh(node.name)
            inner.extend(node.outputs)
        for graph in part.subgraphs():
            inner.extend(dict.fromkeys((*graph.inputs, *graph.initializers.values())))
        for value in inner:
            value.name = value.name and self._fresh(value.name)
        part.remove(nodes)
        self._graph.extend(nodes)
        for tensor in partition.outputs:
            self._publish(tensor, outputs[tensor.name])
        for weight in weights:
            self._graph.register_initializer(weight)

    def finish(self) -> ir.Graph:
        self._graph.outputs.extend(self._values[tensor.name] for tensor in self._manifest.outputs)
        return self._graph

    def _publish(self, tensor: Tensor, value: ir.Value) -> None:
        if tensor.name in self._engine_inputs:
            value = self._shield(value)
        value.name = tensor.name
        self._values[tensor.name] = value

    def _readable(self, name: str) -> ir.Value:
        if name not in self._engine_outputs:
            return self._values[name]
        if name not in self._shielded:
            self._shielded[name] = self._shield(self._values[name])
        return self._shielded[name]

    def _shield(self, value: ir.Value) -> ir.Value:
        """`value` through a Reshape that copies nothing.

        Where the optimiser drops an Identity, a Dropout or a Cast, it renames a neighbour's tensor. It
        drops no Reshape, so this one is that neighbour instead of the EPContext node.
        """
        shape = ir.node(
            "Shape", [value], outputs=[ir.Value(name=self._fresh("shape"))], name=self._fresh("Shape")
        )
        result = ir.Value(name=self._fresh(value.name), type=value.type, shape=value.shape)
        reshape = ir.node("Reshape", [value, shape.outputs[0]], outputs=[result], name=self._fresh("Reshape"))
        self._graph.extend((shape, reshape))
        return result

    def _fresh(self, hint: str | None) -> str:
        return f"{self._prefix}{next(self._numbers)}/{hint or ''}"
