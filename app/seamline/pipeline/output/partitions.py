"""Telling a plan in the names of the uploaded model: where each of its nodes went, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from seamline.graph.analysis import uploaded_name
from seamline.graph.edges import bodies, name_of, operator_of, with_nested
from seamline.graph.origins import origins
from seamline.graph.types import weight_bytes
from seamline.partition.plan import Group
from seamline.partition.selector import Refusal
from seamline.pipeline.planning.partitions import Part
from seamline.pipeline.planning.placement import Layout
from seamline.schema.manifest import Partition
from seamline.schema.report import Fallback, KeptPrecise, PrecisionReport

_CONSTANT = Refusal("constant", "It gives a constant that only ONNX Runtime needs.")


@dataclass(frozen=True)
class Account:
    partitions: tuple[Partition, ...]
    """Without their files."""
    fallbacks: tuple[Fallback, ...]
    unused_nodes: tuple[str, ...]
    weight_share: float
    precision: PrecisionReport


def account_for(layout: Layout, parts: Sequence[Part]) -> Account:
    study = layout.study
    # An override may have put nodes of its own into the source.
    known = set(study.job.inspection.node_names)
    uploaded = {name_of(node): node for node in study.job.source.graph if node.name in known}
    order = {name: position for position, name in enumerate(uploaded)}

    def names(items: Iterable[ir.Node | ir.Value]) -> set[str]:
        return {name for item in items for name in origins(item) if name in order}

    own = {part: names(part.group.own_nodes) for part in parts}
    placed = set().union(*own.values())
    # A constant belongs to the first partition that uses it, and to a backend if it can.
    for part in sorted(parts, key=lambda part: not part.group.accelerated):
        own[part] |= names(part.group.constants) - placed
        placed |= own[part]
    partitions, fallbacks = [], []
    for part in parts:
        group, nodes = part.group, sorted(own[part], key=order.__getitem__)
        partitions.append(
            Partition(
                id=part.id,
                executor=group.executor,
                nodes=tuple(nodes),
                repeated_nodes=tuple(sorted(names(group.repeated) - own[part], key=order.__getitem__)),
                inputs=part.inputs,
                outputs=tuple(map(study.analysis.describe, group.outputs)),
                onnx=None,
                engine=None,
                precision=study.job.options.precision if part.is_reduced else "fp32",
                flops=sum(study.costs.flops[node] for node in group.own_nodes),
                weight_bytes=sum(map(weight_bytes, _weights(group))),
                boundary_bytes=sum(map(study.costs.bytes, (*group.inputs, *group.outputs))),
                operators=dict(Counter(operator_of(uploaded[name]) for name in nodes).most_common()),
                metadata=dict(group.metadata),
            )
        )
        if not group.accelerated:
            fallbacks += _fallbacks(layout, part, [uploaded[name] for name in nodes])
    everything = {value for part in parts for value in _weights(part.group)}
    accelerated = {value for part in parts if part.group.accelerated for value in _weights(part.group)}
    total = sum(map(weight_bytes, everything))
    return Account(
        partitions=tuple(partitions),
        fallbacks=tuple({fallback.node: fallback for fallback in fallbacks}.values()),
        unused_nodes=tuple(name for name in uploaded if name not in placed),
        weight_share=sum(map(weight_bytes, accelerated)) / total
        if total
        else float(any(p.group.accelerated for p in parts)),
        precision=_precision(layout, parts),
    )


def _weights(group: Group) -> list[ir.Value]:
    nested = (
        body
        for node in group.nodes
        if node.attributes
        for inner in with_nested(node)
        for body in bodies(inner)
    )
    return [*group.constants, *(value for body in nested for value in body.initializers.values())]


def _fallbacks(layout: Layout, part: Part, nodes: Sequence[ir.Node]) -> list[Fallback]:
    refusals: dict[str, Refusal] = {}
    flops: Counter[str] = Counter()
    for node in part.group.own_nodes:
        flops[uploaded_name(node)] += layout.study.costs.flops[node]
        for name in origins(node):
            # Of the nodes that one uploaded node became, a real obstacle says more than their cost.
            if name not in refusals or refusals[name].reason in ("not_worth_it", "too_small"):
                refusals[name] = layout.plan.refusals[node]
    return [
        Fallback(
            node=(name := name_of(node)),
            op_type=node.op_type,
            reason=refusals.get(name, _CONSTANT).reason,
            detail=refusals.get(name, _CONSTANT).detail,
            partition=part.id,
            flops=flops[name],
        )
        for node in nodes
    ]


def _precision(layout: Layout, parts: Sequence[Part]) -> PrecisionReport:
    options, flops = layout.study.job.options, layout.study.costs.flops
    kept, reduced, total = [], 0, 0
    halves: set[ir.DataType | None] = set()
    for part in (part for part in parts if part.group.accelerated):
        for node in part.group.own_nodes:
            dtypes = {value.dtype for value in (*node.inputs, *node.outputs) if value is not None}
            uploaded = dtypes & {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}
            halves |= uploaded
            total += flops[node]
            reduced += flops[node] if uploaded or (part.lowered and node.name in part.lowered.reduced) else 0
            if part.lowered and (reason := part.lowered.kept.get(name_of(node))):
                kept.append(KeptPrecise(node=uploaded_name(node), op_type=node.op_type, reason=reason))
    achieved = options.precision if any(part.is_reduced for part in parts) else "fp32"
    if achieved == "fp32" and halves:
        achieved = "bf16" if ir.DataType.BFLOAT16 in halves else "fp16"
    unreduced = (
        any(part.group.accelerated and part.lowered is None for part in parts) and options.precision != "fp32"
    )
    return PrecisionReport(
        asked=options.precision,
        achieved="mixed" if achieved != "fp32" and not halves and (kept or unreduced) else achieved,
        tf32=options.tf32,
        reduced_flop_share=reduced / total if total else 0.0,
        kept_fp32=tuple(kept),
    )
