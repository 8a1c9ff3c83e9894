"""What to do about a located fault, from the cheapest remedy to the dearest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import onnx_ir as ir
from pydantic import Field

from seamline.graph.analysis import uploaded_name
from seamline.graph.edges import name_of, reads
from seamline.partition.selector import Refusal
from seamline.pipeline.planning.placement import rules_for
from seamline.pipeline.ranges.bounds import Tightness
from seamline.pipeline.repair.locate import Cause, mentions
from seamline.pipeline.repair.trials import Trials, piece
from seamline.report.wording import count
from seamline.schema.base import Frozen
from seamline.schema.build import BuildResult

_SIBLINGS_TRIED = 32


class Remedy(Frozen):
    action: Literal["rewrite", "narrow", "cut", "fallback"]
    detail: str
    rule: str | None = Field(None, description="For the whole partition, where the fault is likely to recur.")
    tightness: Tightness = Tightness.PROVEN
    apart: frozenset[tuple[str, str]] = frozenset()
    bans: dict[str, Refusal] = {}


def choose(cause: Cause, core: Sequence[ir.Node], trials: Trials) -> Remedy:
    if not cause.is_size and (remedy := _rewrite(cause, trials) or _narrow(cause, trials)):
        return remedy
    return _cut(cause) if len(cause.nodes) > 1 else _fall_back(cause.nodes[0], core, trials)


def reason_for(result: BuildResult) -> str:
    return "wrong_results" if result.fault == "wrong_results" else "build_failed"


def give_up(nodes: Sequence[ir.Node], reason: str, detail: str) -> Remedy:
    bans = dict.fromkeys(map(name_of, nodes), Refusal(reason, detail))
    return Remedy(
        action="fallback",
        detail=f"Moved {count(len(nodes), 'node')} to ONNX Runtime.",
        bans=bans,
    )


def _rewrite(cause: Cause, trials: Trials) -> Remedy | None:
    study = trials.failure.part.study
    names = set(map(name_of, cause.nodes))
    error, rules = trials.failure.result.error, rules_for(study.job, "failed")
    for rule in sorted(rules, key=lambda rule: not any(mentions(error, op) for op in rule.ops or ())):
        rewritten, applied = study.rewritten([rule], names)
        kept = names.union(*(each.added for each in applied))
        if applied and trials.builds(
            rewritten, [node for node in rewritten.model.graph if node.name in kept]
        ):
            return Remedy(
                action="rewrite",
                detail=f"Applied the rule {rule.name} to the partition. {rule.summary}",
                rule=rule.name,
            )
    return None


def _narrow(cause: Cause, trials: Trials) -> Remedy | None:
    """A count that may be 0, or as large as its input, can be more than the builder copes with."""
    study = trials.failure.part.study
    symbols, dims = study.analysis.symbols, study.analysis.dims
    inputs = piece(study, cause.nodes).inputs
    roots = {root for value in inputs for dim in dims.get(value) or () for root in symbols.roots_of(dim)}
    if all(symbols.roots[root].limit is None for root in roots):
        return None
    details = {
        Tightness.NOT_EMPTY: "Left empty tensors out of the profiles",
        Tightness.AS_OBSERVED: "Bounded data-dependent counts by what the samples gave, with headroom",
    }
    for tightness, detail in details.items():
        if tightness > study.evidence.tightness and trials.builds(study.tightened(tightness), cause.nodes):
            return Remedy(
                action="narrow",
                detail=f"{detail}. The runtime gives other calls to ONNX Runtime.",
                tightness=tightness,
            )
    return None


def _cut(cause: Cause) -> Remedy:
    nodes = cause.nodes
    before, after = nodes[0], [nodes[-1]]
    if cause.is_size:
        before, later = nodes[len(nodes) // 2 - 1], nodes[len(nodes) // 2 :]
        inside = {value for node in later for value in node.outputs}
        after = [node for node in later if inside.isdisjoint(reads(node))]
    detail = f"Cut between '{uploaded_name(before)}' and '{uploaded_name(after[0])}', which build apart."
    return Remedy(
        action="cut", detail=detail, apart=frozenset((name_of(before), name_of(node)) for node in after)
    )


def _fall_back(culprit: ir.Node, core: Sequence[ir.Node], trials: Trials) -> Remedy:
    """Trying its like now is cheaper than finding each of them by another search."""
    result = trials.failure.result
    siblings = [node for node in core if node.op_type == culprit.op_type and node is not culprit]
    if result.fault in ("timeout", "memory"):
        siblings = []
    failing = [culprit, *(node for node in siblings[:_SIBLINGS_TRIED] if trials.reproduces([node]))]
    return give_up(failing, reason_for(result), result.error[:1000])
