"""Build, learn from each failure, and plan again, until everything builds.

Repairs become constraints on the planner rather than edits of a plan, so each round again joins
all the neighbours that nothing keeps apart.
"""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from seamline.graph.analysis import uploaded_name
from seamline.graph.edges import name_of
from seamline.graph.extract import extract
from seamline.graph.save import save
from seamline.pipeline.forge import Failure, Forge
from seamline.pipeline.parts import Part, make_parts, trial_profiles
from seamline.pipeline.placement import Constraints, Layout, place
from seamline.pipeline.reference import Reference
from seamline.pipeline.repair.locate import locate
from seamline.pipeline.repair.remedies import Remedy, choose, give_up
from seamline.pipeline.repair.trials import Budget, BudgetSpentError, Trials, piece
from seamline.schema.report import Repair

_MOST_REPRODUCERS = 20


@dataclass(frozen=True)
class Healed:
    layout: Layout
    parts: Sequence[Part]
    repairs: tuple[Repair, ...]


def heal(layout: Layout, forge: Forge, reference: Reference) -> Healed:
    job = layout.study.job
    repairs: list[Repair] = []
    budget = None
    seen: set[tuple[object, ...]] = set()
    while True:
        parts, failures = forge.build(make_parts(layout))
        if not failures:
            return Healed(layout, parts, tuple(repairs))
        budget = budget or Budget(job.options.repair_budget, forge)
        remedies = []
        for failure in failures:
            job.journal.say(f"Repairing {failure.part.id}: {failure.result.error[:200]}")
            attempt = (*map(name_of, failure.part.group.nodes), layout.study.evidence.tightness)
            remedy, repair = _diagnose(failure, forge, budget, len(repairs), is_stuck=attempt in seen)
            seen.add(attempt)
            job.journal.say(remedy.detail)
            remedies.append((failure, remedy))
            repairs.append(repair)
        layout = _apply(layout, remedies, reference)


def _diagnose(
    failure: Failure, forge: Forge, budget: Budget, number: int, *, is_stuck: bool
) -> tuple[Remedy, Repair]:
    part, result = failure.part, failure.result
    start, builds = time.monotonic(), forge.builds
    core = [
        node for node in part.group.nodes if node not in part.study.analysis.repeatable
    ] or part.group.nodes
    trials = Trials(failure, forge, budget)
    nodes: Sequence[ir.Node] = core
    try:
        budget.check()
        if is_stuck:
            remedy = give_up(core, "build_failed", result.error[:1000])
        else:
            cause = locate(
                core, result.error, trials.reproduces, exhausted=result.fault in ("timeout", "memory")
            )
            nodes = cause.nodes
            remedy = choose(cause, core, trials)
    except BudgetSpentError:
        remedy = give_up(nodes, "repair_budget", f"The repair budget was spent. {result.error[:1000]}")
    repair = Repair(
        fault=result.fault or "error",
        error=result.error[:4000],
        nodes=tuple(dict.fromkeys(map(uploaded_name, nodes))),
        action=remedy.action,
        detail=remedy.detail,
        builds=forge.builds - builds,
        seconds=round(time.monotonic() - start, 2),
        reproducer=_write_reproducer(part, nodes, f"reproducer-{number + 1}.onnx")
        if number < _MOST_REPRODUCERS
        else None,
    )
    return remedy, repair


def _write_reproducer(part: Part, nodes: Sequence[ir.Node], name: str) -> str:
    region = piece(part.study, nodes)
    model = extract(region, part.study.analysis, "reproducer")
    profiles = trial_profiles(part.study, region) or part.profiles
    model.metadata_props["seamline.profiles"] = json.dumps(
        [{key: profile.model_dump() for key, profile in each.items()} for each in profiles]
    )
    save(model, part.study.job.task.output / name)
    return name


def _apply(layout: Layout, remedies: Sequence[tuple[Failure, Remedy]], reference: Reference) -> Layout:
    study = layout.study
    bans, apart = dict(layout.constraints.bans), set(layout.constraints.apart)
    for failure, remedy in remedies:
        group = failure.part.group
        bans |= {(group.executor, name): refusal for name, refusal in remedy.bans.items()}
        apart |= remedy.apart
        if remedy.rule is not None:
            study, _ = study.rewritten([remedy.rule], set(map(name_of, group.nodes)))
        if remedy.tightness > study.evidence.tightness:
            study = study.tightened(remedy.tightness)
    # New boundaries rest on inference, so hold it to real runs first.
    if (bans or apart) and not study.observations:
        study = study.observed(reference)
    return place(study, Constraints(bans, frozenset(apart)))
