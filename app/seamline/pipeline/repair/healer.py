"""Build, learn from each failure, and plan again, until everything builds.

Repairs become constraints on the planner rather than edits of a plan, so each round again joins
all the neighbours that nothing keeps apart.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from seamline.graph.analysis import uploaded_name
from seamline.graph.edges import name_of
from seamline.pipeline.build.engines import Failure, Forge
from seamline.pipeline.checks.verifier import Verifier
from seamline.pipeline.planning.partitions import Part, make_parts
from seamline.pipeline.planning.placement import Layout, place, require_full
from seamline.pipeline.repair.lessons import Lesson, Memory, apply
from seamline.pipeline.repair.locate import locate
from seamline.pipeline.repair.remedies import choose, give_up, reason_for
from seamline.pipeline.repair.trials import Budget, BudgetSpentError, Trials
from seamline.schema.report import Repair

_MOST_REPRODUCERS = 20


@dataclass(frozen=True)
class Healed:
    layout: Layout
    parts: Sequence[Part]
    repairs: tuple[Repair, ...]


def heal(
    layout: Layout,
    forge: Forge,
    verifier: Verifier,
    meanwhile: Callable[[Sequence[Part]], None] | None = None,
) -> Healed:
    """`meanwhile` gets the parts of each round when their builds begin, as the verifier does."""
    job, memory = layout.study.job, Memory(layout, forge)

    def beside(parts: Sequence[Part]) -> None:
        verifier.begin(parts)
        if meanwhile is not None:
            meanwhile(parts)

    if lessons := memory.recall():
        job.journal.note("The repairs were reused from an earlier job on a model of the same structure.")
        layout = _replan(layout, lessons, verifier)
    budget = None
    seen: set[tuple[object, ...]] = set()
    while True:
        parts = make_parts(require_full(layout))
        parts, failures = forge.build(parts, functools.partial(beside, parts))
        if not failures:
            if seen:
                memory.keep(lessons)
            return Healed(layout, parts, tuple(lesson.repair for lesson in lessons))
        verifier.abandon()
        budget = budget or Budget(job.options.repair_budget, forge)
        for failure in failures:
            job.journal.say(f"Repairing {failure.part.id}: {failure.result.error[:200]}")
            attempt = (*map(name_of, failure.part.group.nodes), layout.study.evidence.tightness)
            lessons.append(_diagnose(failure, forge, budget, len(lessons) + 1, is_stuck=attempt in seen))
            seen.add(attempt)
            job.journal.say(lessons[-1].remedy.detail)
        layout = _replan(layout, lessons[-len(failures) :], verifier)


def _diagnose(failure: Failure, forge: Forge, budget: Budget, number: int, *, is_stuck: bool) -> Lesson:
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
            remedy = give_up(core, reason_for(result), result.error[:1000])
        else:
            cause = locate(
                core, result.error, trials.reproduces, exhausted=result.fault in ("timeout", "memory")
            )
            nodes = cause.nodes
            remedy = choose(cause, core, trials)
    except BudgetSpentError:
        remedy = give_up(nodes, "repair_budget", f"The repair budget was spent. {result.error[:1000]}")
    return Lesson(
        executor=part.group.executor,
        partition=tuple(map(name_of, part.group.nodes)),
        cause=tuple(map(name_of, nodes)),
        remedy=remedy,
        repair=Repair(
            fault=result.fault or "error",
            error=result.error[:4000],
            nodes=tuple(dict.fromkeys(map(uploaded_name, nodes))),
            action=remedy.action,
            detail=remedy.detail,
            builds=forge.builds - builds,
            seconds=round(time.monotonic() - start, 2),
            reproducer=f"reproducer-{number}.onnx" if number <= _MOST_REPRODUCERS else None,
        ),
    )


def _replan(layout: Layout, lessons: Sequence[Lesson], verifier: Verifier) -> Layout:
    study, constraints = apply(lessons, layout.study, layout.constraints)
    # New boundaries rest on inference, so hold it to real runs first.
    if (constraints.bans or constraints.apart) and not study.observations:
        study = study.observed(verifier.reference)
    return place(study, constraints)
