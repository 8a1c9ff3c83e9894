"""Whether a group pays for its boundary."""

from __future__ import annotations

from seamline.graph.cost import Costs
from seamline.partition.plan import Group
from seamline.partition.selector import Refusal

# A CPU core does about one FLOP in the time that a byte takes to cross the bus.
_FLOPS_PER_BYTE = 1
# Starting an engine and waiting for it costs what a CPU does in that time. A small model is
# charged a share of its own work instead, or none of it would ever be compiled.
_LAUNCH_FLOPS = 20_000_000
_LAUNCH_SHARE = 0.01


class Worth:
    def __init__(self, costs: Costs, min_partition_size: int | None) -> None:
        self._costs = costs
        self._least_nodes = min_partition_size
        self._launch = min(_LAUNCH_FLOPS, int(_LAUNCH_SHARE * sum(costs.flops.values())))

    def judge(self, group: Group) -> Refusal | None:
        nodes = group.own_nodes
        subject = f"Its partition of {len(nodes)} node{'s' * (len(nodes) != 1)}"
        if self._least_nodes is not None:
            small = len(nodes) < self._least_nodes
            return (
                Refusal("too_small", f"{subject} is below min_partition_size {self._least_nodes}.")
                if small
                else None
            )
        # The model's own inputs and outputs travel whoever computes them.
        inner = [value for value in group.inputs if not value.is_graph_input()]
        inner += [value for value in group.outputs if not value.is_graph_output()]
        crossing = sum(map(self._costs.bytes, inner))
        flops = sum(self._costs.flops[node] for node in nodes)
        if flops >= crossing * _FLOPS_PER_BYTE + self._launch:
            return None
        price = f"a launch and {crossing:,} bytes across its boundary"
        return Refusal("not_worth_it", f"{subject} does {flops:,} FLOPs, too few to pay for {price}.")
