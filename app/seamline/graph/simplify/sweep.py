"""One pass in running order that folds constants, takes constant branches and merges equal nodes."""

from __future__ import annotations

import onnx_ir as ir

from seamline.graph.edges import bodies
from seamline.graph.names import Names
from seamline.graph.origins import add_origins, origins
from seamline.graph.simplify.constants import constant_of, constant_tensor, initializer, is_constant
from seamline.graph.simplify.fold import ConstantFolder
from seamline.graph.simplify.origin_tracker import OriginTracker, detach
from seamline.graph.simplify.subexpressions import SMALL_BYTES, CommonSubexpressions


class Sweep:
    """Value names must be unique across nested graphs. Recursion follows nesting."""

    def __init__(self, model: ir.Model, tracker: OriginTracker, max_fold_bytes: int) -> None:
        self.changed = False
        self._model = model
        self._tracker = tracker
        self._folder = ConstantFolder(model, max_fold_bytes)
        self._node_names: Names | None = None

    def run(self, graph: ir.Graph) -> None:
        seen = CommonSubexpressions()
        gone = []
        # The iterator also visits the nodes of a branch that is spliced in after its If.
        for node in graph:
            if self._replace(graph, node, seen):
                self._tracker.note_inputs(node)
                detach(node)
                gone.append(node)
            elif node.attributes and (nested := bodies(node)):
                self._tracker.note_inputs(node)
                for body in nested:
                    self.run(body)
        graph.remove(gone)
        self.changed |= bool(gone)

    def _replace(self, graph: ir.Graph, node: ir.Node, seen: CommonSubexpressions) -> bool:
        if node.domain:
            return False
        if node.op_type == "If":
            return self._take_branch(graph, node)
        if node.op_type == "Identity" and (tensor := constant_of(node.inputs[0])) is not None:
            return self._alias(graph, node, tensor)
        if is_constant(node):
            tensor = constant_tensor(list(node.attributes.values()))
            tensors = None if tensor is None else [tensor]
        else:
            tensors = self._folder.fold(node)
        if tensors is not None:
            for value, tensor in zip((value for value in node.outputs if value.name), tensors, strict=True):
                self._make_constant(graph, node, value, tensor)
            return True
        earlier = seen.earlier(node)
        if earlier is None or any(value.is_graph_output() for value in node.outputs):
            return False
        for value, kept in zip(node.outputs, earlier.outputs, strict=True):
            value.replace_all_uses_with(kept)
        self._tracker.absorb(earlier, [node])
        return True

    def _make_constant(
        self, graph: ir.Graph, node: ir.Node, old: ir.Value, tensor: ir.TensorProtocol
    ) -> ir.Value:
        new = initializer(old.name, tensor)
        graph.register_initializer(new)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._tracker.absorb(new, [node])
        return new

    def _alias(self, graph: ir.Graph, node: ir.Node, tensor: ir.TensorProtocol) -> bool:
        """PyTorch shares a weight through Identity. A second initializer would store it twice."""
        source, output = node.inputs[0], node.outputs[0]
        assert source is not None
        if output.is_graph_output() or tensor.dtype == ir.DataType.STRING or tensor.nbytes <= SMALL_BYTES:
            self._make_constant(graph, node, output, tensor)
        else:
            output.replace_all_uses_with(source)
            self._tracker.absorb(source, [node])
        return True

    def _take_branch(self, graph: ir.Graph, node: ir.Node) -> bool:
        condition = constant_of(node.inputs[0])
        if condition is None or condition.size != 1:
            return False
        branch = node.attributes.get_graph("then_branch" if condition.numpy().item() else "else_branch")
        if branch is None or len(branch.outputs) != len(node.outputs) or branch.inputs:
            return False
        self._tracker.note_inputs(node)
        results, nodes, weights = list(branch.outputs), list(branch), list(branch.initializers.values())
        branch.outputs.clear()
        branch.remove(nodes)
        for weight in weights:
            del branch.initializers[weight.name or ""]
            graph.register_initializer(weight)
        renamed = set()
        for old, new in zip(node.outputs, results, strict=True):
            if not old.name:
                continue
            if new.const_value is not None and new.is_initializer():
                self._make_constant(graph, node, old, new.const_value)
                continue
            if new in renamed:
                nodes.append(ir.Node("", "Identity", [new], name=self._node_name(f"{node.name}/Identity")))
                new = nodes[-1].outputs[0]
            renamed.add(new)
            new.name, new.type, new.shape = old.name, old.type or new.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            self._tracker.absorb(new.producer() or new, [node])
        for inner in nodes:
            add_origins(inner, origins(node))
        graph.insert_after(node, nodes)
        return True

    def _node_name(self, wanted: str) -> str:
        if self._node_names is None:
            self._node_names = Names(node.name or "" for node in self._model.graph.all_nodes())
        return self._node_names.claim(wanted)
