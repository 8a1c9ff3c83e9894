"""What to do about a located fault, from the cheapest remedy to the dearest."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir
from pydantic import Field

from seamline.graph.analysis import uploaded_name
from seamline.graph.edges import name_of, reads, with_nested
from seamline.partition.selector import Refusal
from seamline.pipeline.candidate import EngineFault
from seamline.pipeline.planning.partitions import piece
from seamline.pipeline.planning.placement import rules_for
from seamline.pipeline.ranges.bounds import Tightness
from seamline.pipeline.repair.locate import Cause, mentions
from seamline.pipeline.repair.trials import Trials
from seamline.report.wording import count
from seamline.schema.base import Frozen
from seamline.schema.build import BuildResult
from seamline.schema.report import RepairAction

_SIBLINGS_TRIED = 32
_RAISED_AT_AN_END = 4
_FAILURES = {"wrong_results": "gives wrong results for", "misread": "misreads"}


class Remedy(Frozen):
    action: RepairAction
    detail: str
    rule: str | None = None
    rewritten: tuple[str, ...] = Field((), description="The nodes that the rule is for.")
    tightness: Tightness = Tightness.PROVEN
    apart: frozenset[tuple[str, str]] = frozenset()
    bans: dict[str, Refusal] = {}
    keep_fp32: dict[str, str] = Field({}, description="By node, the reason.")


def choose(cause: Cause, trials: Trials) -> Remedy:
    attempts = [_raise_precision, _rewrite, _narrow]
    if len(cause.nodes) > 1 and trials.fault.result.fault in ("error", "crash"):
        # Raising mends one run of nodes in each round. A rule mends all its like, and keeps the precision.
        attempts = [_rewrite, _raise_precision, _narrow]
    for attempt in () if cause.is_size else attempts:
        if remedy := attempt(cause, trials):
            return remedy
    return _cut(cause, trials.fault) if _can_be_cut(cause, trials) else _move(cause, trials)


def give_up(fault: EngineFault, nodes: Sequence[ir.Node], *, is_spent: bool = False) -> Remedy:
    """When the search cannot go on: FP32 if the suspects are lowered, and else ONNX Runtime."""
    spent = f"The repair budget was spent. {fault.result.error[:1000]}"
    if fault.partition.is_lowered:
        unfound = f"Its partition fails in {fault.partition.precision.upper()}, at a node that was not found."
        return _keep_fp32(fault.partition.group.nodes, spent if is_spent else unfound)
    return _ban(nodes, Refusal("repair_budget", spent)) if is_spent else _ban(nodes, _refusal(fault.result))


def repeat_rewrite(name: str, trials: Trials) -> tuple[Remedy, Sequence[ir.Node]] | None:
    """A rule that mended the same error in another partition, with the nodes that it replaces in this one."""
    partition = trials.fault.partition
    names = tuple(name_of(inner) for node in partition.group.nodes for inner in with_nested(node))
    rules = [rule for rule in rules_for(trials.job, "failed") if rule.name == name]
    _, applied = partition.analysed.rewritten(trials.job, rules, set(names))
    if not applied:
        return None
    replaced = {node for each in applied for node in each.replaced}
    nodes = [n for n in partition.group.nodes if not replaced.isdisjoint(map(name_of, with_nested(n)))]
    detail = f"Applied the rule {name} to the partition, as for the same error before. {rules[0].summary}"
    return Remedy(action="rewrite", detail=detail, rule=name, rewritten=names), nodes


def _raise_precision(cause: Cause, trials: Trials) -> Remedy | None:
    partition = trials.fault.partition
    if not (partition.lowered and trials.passes(partition.analysed, cause.nodes, lowered=False)):
        return None
    failure, label = (
        _FAILURES.get(trials.fault.result.fault or "", "does not build"),
        partition.precision.upper(),
    )
    if len(cause.nodes) == 1:
        return _keep_fp32(_with_siblings(cause, trials), f"The backend {failure} it in {label}.")
    # The fault needs both ends of the run, and what lies between may have no part in it. If it has, the
    # next round finds the fault again.
    lowered = [node for node in cause.nodes if node.name in partition.lowered.nodes] or cause.nodes
    ends = list(dict.fromkeys([*lowered[:_RAISED_AT_AN_END], *lowered[-_RAISED_AT_AN_END:]]))
    run = f"from '{uploaded_name(cause.nodes[0])}' to '{uploaded_name(cause.nodes[-1])}'"
    return _keep_fp32(ends, f"The backend {failure} the nodes {run} together in {label}.")


def _keep_fp32(nodes: Sequence[ir.Node], reason: str) -> Remedy:
    return Remedy(
        action="raise_precision",
        detail=f"Kept {count(len(nodes), 'node')} in FP32.",
        keep_fp32=dict.fromkeys(map(name_of, nodes), reason),
    )


def _rewrite(cause: Cause, trials: Trials) -> Remedy | None:
    analysed = trials.fault.partition.analysed
    names = {name_of(inner) for node in cause.nodes for inner in with_nested(node)}
    error, is_misread = trials.fault.result.error, trials.fault.result.fault == "misread"
    # A misread node is one that the parser should have refused.
    rules = rules_for(trials.job, "failed", "refused") if is_misread else rules_for(trials.job, "failed")
    for rule in sorted(rules, key=lambda rule: not any(mentions(error, op) for op in rule.ops or ())):
        rewritten, applied = analysed.rewritten(trials.job, [rule], names)
        kept = names.union(*(each.added for each in applied))
        if applied and trials.passes(
            rewritten, [node for node in rewritten.model.graph if node.name in kept]
        ):
            # A fault of the builder is likely to recur elsewhere in the partition.
            nodes = _with_siblings(cause, trials) if is_misread else trials.fault.partition.group.nodes
            scope = count(len(nodes), "node") if is_misread else "the partition"
            return Remedy(
                action="rewrite",
                detail=f"Applied the rule {rule.name} to {scope}. {rule.summary}",
                rule=rule.name,
                rewritten=tuple(name_of(inner) for node in nodes for inner in with_nested(node)),
            )
    return None


def _narrow(cause: Cause, trials: Trials) -> Remedy | None:
    """A count that may be 0, or as large as its input, can be more than the builder copes with."""
    analysed = trials.fault.partition.analysed
    symbols, dims = analysed.analysis.symbols, analysed.analysis.dims
    inputs = piece(analysed, cause.nodes).inputs
    roots = {root for value in inputs for dim in dims.get(value) or () for root in symbols.roots_of(dim)}
    if trials.fault.result.fault == "misread" or all(symbols.roots[root].limit is None for root in roots):
        return None
    details = {
        Tightness.NOT_EMPTY: "Left empty tensors out of the profiles",
        Tightness.AS_OBSERVED: "Bounded data-dependent counts by what the samples gave, with headroom",
    }
    for tightness, detail in details.items():
        if tightness > analysed.basis.tightness and trials.passes(
            analysed.tightened(trials.job, tightness), cause.nodes
        ):
            return Remedy(
                action="narrow",
                detail=f"{detail}. The runtime gives other calls to ONNX Runtime.",
                tightness=tightness,
            )
    return None


def _can_be_cut(cause: Cause, trials: Trials) -> bool:
    """A misreading that only could not be checked in a piece would be left in an engine, unseen."""
    nodes, analysed = cause.nodes, trials.fault.partition.analysed
    if len(nodes) > 1 and trials.fault.result.fault == "misread":
        return trials.passes(analysed, nodes[:-1]) and trials.passes(analysed, nodes[1:])
    return len(nodes) > 1


def _cut(cause: Cause, fault: EngineFault) -> Remedy:
    nodes = cause.nodes
    before, after = nodes[0], [nodes[-1]]
    if cause.is_size:
        before, later = nodes[len(nodes) // 2 - 1], nodes[len(nodes) // 2 :]
        inside = {value for node in later for value in node.outputs}
        after = [node for node in later if inside.isdisjoint(reads(node))]
    apart = "are read rightly apart" if fault.result.fault == "misread" else "build apart"
    detail = f"Cut between '{uploaded_name(before)}' and '{uploaded_name(after[0])}', which {apart}."
    return Remedy(
        action="cut", detail=detail, apart=frozenset((name_of(before), name_of(node)) for node in after)
    )


def _move(cause: Cause, trials: Trials) -> Remedy:
    nodes, fault = _with_siblings(cause, trials), trials.fault
    remedy = _ban(nodes, _refusal(fault.result))
    if fault.result.fault != "misread":
        return remedy
    # What was seen at a node says more than what became of it at the end of the partition.
    seen = {name_of(node): _refusal(trials.shown.get((node,), fault.result)) for node in nodes}
    return remedy.model_copy(update={"bans": seen})


def _refusal(result: BuildResult) -> Refusal:
    reason = result.fault if result.fault in ("wrong_results", "misread") else "build_failed"
    return Refusal(reason, result.error[:1000])


def _ban(nodes: Sequence[ir.Node], refusal: Refusal) -> Remedy:
    detail = f"Moved {count(len(nodes), 'node')} to ONNX Runtime."
    return Remedy(action="fallback", detail=detail, bans=dict.fromkeys(map(name_of, nodes), refusal))


def _with_siblings(cause: Cause, trials: Trials) -> Sequence[ir.Node]:
    """Trying other nodes of a lone culprit's operator now is cheaper than finding each by another search."""
    culprit = cause.nodes[0]
    if len(cause.nodes) > 1 or trials.fault.result.fault in ("timeout", "memory"):
        return cause.nodes
    siblings = [n for n in trials.fault.nodes if n.op_type == culprit.op_type and n is not culprit]
    return [culprit, *(node for node in siblings[:_SIBLINGS_TRIED] if trials.reproduces([node]))]
