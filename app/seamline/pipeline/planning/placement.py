"""The rewrite and partition stages: from a study to a plan."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from seamline.backends.protocol import Backend, Context
from seamline.errors import NotFullyCompiledError
from seamline.graph.analysis import uploaded_name
from seamline.graph.edges import name_of, operator_of, reads, with_nested
from seamline.graph.origins import origins
from seamline.graph.rewrite import Rule, Trigger
from seamline.partition.plan import Plan
from seamline.partition.planner import Planner
from seamline.partition.selector import Refusal
from seamline.pipeline.job import Job
from seamline.pipeline.planning.analysed import Study
from seamline.report.wording import printable

# An expanded operator may hold another composite one.
_REWRITE_ROUNDS = 3


@dataclass(frozen=True)
class Constraints:
    """What repair has learned. It goes by node name, so it outlasts rewrites."""

    bans: Mapping[tuple[str, str], Refusal] = field(default_factory=dict)
    """By backend and node."""
    apart: frozenset[tuple[str, str]] = frozenset()


@dataclass(frozen=True, eq=False)
class Layout:
    study: Study
    plan: Plan
    constraints: Constraints


def rewrite(study: Study) -> Study:
    """Apply the rules that always help, then those that turn refused nodes into accepted ones."""
    job = study.job
    _note_idle_exclusions(study)
    if not job.options.rewrite or not any(backend.rewrites() for backend in job.backends.values()):
        return study
    study, _ = study.rewritten(rules_for(job, "always"), _rewritable(study))
    start, refused = study, _refused(study) & _rewritable(study)
    hopeful = refused
    while hopeful:
        study, left = start, hopeful
        roots: dict[str, str] = {name: name for name in hopeful}
        for _ in range(_REWRITE_ROUNDS):
            study, applied = study.rewritten(rules_for(job, "refused"), left)
            if not applied:
                break
            for each in applied:
                roots |= dict.fromkeys(
                    each.added, next(roots[name] for name in each.replaced if name in roots)
                )
            left = _refused(study) & (roots.keys() - refused)
        # A rewrite whose result is refused too would only slow ONNX Runtime down.
        futile = {roots[name] for name in left - refused}
        if not futile:
            return study
        hopeful -= futile
    return start


def rules_for(job: Job, trigger: Trigger) -> list[Rule]:
    rules = (rule for backend in job.backends.values() for rule in backend.rewrites())
    return list(dict.fromkeys(rule for rule in rules if trigger in rule.trigger))


def place(study: Study, constraints: Constraints) -> Layout:
    job = study.job
    _introduce(study)
    nodes = {name_of(node): node for node in study.model.graph}
    bans = {(backend, nodes[name]): why for (backend, name), why in constraints.bans.items() if name in nodes}
    apart = [(nodes[a], nodes[b]) for a, b in constraints.apart if a in nodes and b in nodes]
    # When everything must compile, a small region is no obstacle of its own.
    least = job.options.min_partition_size or (1 if job.options.require_full else None)
    planner = Planner(
        study.analysis, study.costs, list(job.backends.values()), least, set(job.inspection.tensor_names)
    )
    plan = planner.plan(bans | _bans(study), apart)
    # A backend may read more tensors as shapes than ONNX does, and then needs the range of their contents.
    untracked = {
        name_of(value)
        for group in plan.groups
        for value in group.inputs
        if value.name in group.shape_inputs and study.analysis.contents.get(value) is None
    }
    if not untracked <= study.analysis.followed:
        return place(study.following(untracked), constraints)
    return Layout(study, plan, constraints)


def require_full(layout: Layout) -> Layout:
    if layout.study.job.options.require_full and layout.plan.refusals:
        raise NotFullyCompiledError(_obstacles(layout.plan))
    return layout


def _introduce(study: Study) -> None:
    job = study.job
    for backend in job.backends.values():
        known = getattr(backend, "context", None)
        if known is None or known.analysis is not study.analysis or known.extents is not study.bounds:
            backend.context = Context(
                study.analysis, job.options, job.scratch, job.child, study.bounds, job.journal.warn
            )
            backend.before_partitioning()


def _refused(study: Study) -> set[str]:
    _introduce(study)
    backends = study.job.backends.values()
    return {name_of(node) for node in study.model.graph if all(backend.select(node) for backend in backends)}


def _rewritable(study: Study) -> set[str]:
    """An excluded node stays as it is."""
    excluded = _excluded(study)
    return {name_of(node) for node in study.model.graph if node not in excluded}


def _bans(study: Study) -> dict[tuple[str, ir.Node], Refusal]:
    bans = {}
    excluded = _excluded(study)
    for name, backend in study.job.backends.items():
        for node, refusal in (
            _unbounded(study, backend) | _data_dependent(study, backend) | excluded
        ).items():
            bans[name, node] = refusal
    return bans


def _unbounded(study: Study, backend: Backend) -> dict[ir.Node, Refusal]:
    """Where samples could not give a missing bound, the job goes on without an engine for its readers."""
    if study.evidence.takes_samples or not backend.makes_engines:
        return {}
    return {
        node: Refusal(
            "unknown_shape",
            f"Nothing bounds the shape of '{value.name}', and no sample can show it. Give it in shapes.",
        )
        for node in study.model.graph
        for value in reads(node)
        for bounds in study.bounds
        if any(root.kind != "input_value" for root in bounds.missing(value, with_values=False))
    }


def _data_dependent(study: Study, backend: Backend) -> dict[ir.Node, Refusal]:
    if not study.job.options.split_data_dependent:
        return {}
    return {
        node: Refusal("data_dependent_shape", source.detail)
        for node, source in study.analysis.sources.items()
        if not (source.from_inputs and backend.takes_input_shape_values)
    }


def _excluded(study: Study) -> dict[ir.Node, Refusal]:
    options = study.job.options
    if not (options.exclude_ops or options.exclude_nodes):
        return {}
    ops = set(options.exclude_ops)
    matcher = _matcher(options.exclude_nodes)
    uploaded = {name_of(node): node for node in study.job.source.graph}
    found = {}
    for node in study.model.graph:
        # The node itself, what its bodies hold, and the calls of functions that it came from.
        sources = [uploaded[name] for name in origins(node) if name in uploaded]
        kin = [*with_nested(node), *(source for source in sources if source.domain)]
        if hit := next((other.op_type for other in kin if ops & {other.op_type, operator_of(other)}), None):
            found[node] = Refusal("excluded", f"{hit} is in exclude_ops.")
        elif hit := next(filter(matcher.match, _names(node)), None):
            found[node] = Refusal("excluded", f"'{hit}' matches exclude_nodes.")
    return found


def _matcher(patterns: Sequence[str]) -> re.Pattern[str]:
    # Names hold brackets more often than patterns need them.
    return re.compile("|".join(fnmatch.translate(each.replace("[", "[[]")) for each in patterns) or "(?!)")


def _names(node: ir.Node) -> list[str]:
    """The uploaded nodes that it came from, and the nodes of its bodies."""
    return [*origins(node), *(name_of(inner) for inner in with_nested(node) if inner is not node)]


def _note_idle_exclusions(study: Study) -> None:
    """An exclusion that moves nothing is a slip of the pen, or names what was folded into a constant."""
    job = study.job
    if not (job.options.exclude_ops or job.options.exclude_nodes):
        return
    calls = (node for node in job.source.graph if node.domain)
    nodes = [*study.model.graph.all_nodes(), *calls]
    operators = {name for node in nodes for name in (node.op_type, operator_of(node))}
    names = [name for node in study.model.graph for name in _names(node)]
    idle = [f"'{op}' in exclude_ops" for op in job.options.exclude_ops if op not in operators]
    for pattern in job.options.exclude_nodes:
        if not any(map(_matcher([pattern]).match, names)):
            idle.append(f"'{pattern}' in exclude_nodes")
    for each in idle:
        job.journal.note(
            f"{each} has no effect: there is no such node, or it is unused or became a constant."
        )


def _obstacles(plan: Plan) -> str:
    by_cause: dict[tuple[str, str, str], list[str]] = {}
    for node, refusal in plan.refusals.items():
        by_cause.setdefault((node.op_type, refusal.reason, refusal.detail), []).append(uploaded_name(node))
    lines = [
        printable(f"{op} ({', '.join(names)}): {reason}: {detail}")
        for (op, reason, detail), names in by_cause.items()
    ]
    return f"require_full is set, and {len(plan.refusals)} of the nodes would fall back.\n" + "\n".join(lines)
