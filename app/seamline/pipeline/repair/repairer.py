"""From findings to the next plan.

A repair becomes a constraint on the planner rather than an edit of a plan, so each round again joins all
the neighbours that nothing keeps apart.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from concurrent.futures import Future

import onnx_ir as ir

from seamline.errors import SeamlineError
from seamline.graph.analysis import uploaded_name
from seamline.graph.edges import name_of
from seamline.partition.selector import Refusal
from seamline.pipeline.build.engines import EngineBuilder
from seamline.pipeline.candidate import Candidate, EngineFault, Inexact, Slower
from seamline.pipeline.job import Job
from seamline.pipeline.planning.placement import Constraints, Placement, place, rules_for
from seamline.pipeline.reference.runs import Reference
from seamline.pipeline.repair.locate import locate
from seamline.pipeline.repair.records import RepairCache, RepairRecord, reproducer
from seamline.pipeline.repair.remedies import choose, give_up, repeat_rewrite
from seamline.pipeline.repair.trials import Budget, BudgetSpentError, Trials, is_same_error
from seamline.schema.report import Repair

_MOST_REPRODUCERS = 20


class Repairer:
    def __init__(
        self, job: Job, first: Placement, reference: Future[Reference], engines: EngineBuilder
    ) -> None:
        self._job, self._reference, self._engines = job, reference, engines
        self._cache = RepairCache(job, first, engines)
        self._budget: Budget | None = None
        self._records: list[RepairRecord] = []
        self._reproducers: dict[str, ir.Model] = {}
        self._tried: set[tuple[object, ...]] = set()

    def recall(self, placement: Placement) -> Placement:
        """With the repairs of an earlier job on a model of the same structure."""
        if not (records := self._cache.get()):
            return placement
        self._job.log.note("The repairs were reused from an earlier job on a model of the same structure.")
        return self._replan(placement, placement.constraints, records)

    def repair(self, candidate: Candidate) -> Placement:
        # No repair would mend what the reference finds wrong with the inputs.
        self._reference.result()
        constraints = candidate.placement.constraints
        records: list[RepairRecord] = []
        for finding in candidate.findings:
            match finding:
                case EngineFault():
                    records.append(self._diagnose(finding, constraints, [*self._records, *records]))
                case Slower(partition, detail):
                    bans = {
                        (partition.group.executor, name_of(n)): Refusal("slower", detail)
                        for n in partition.core
                    }
                    constraints = dataclasses.replace(constraints, bans={**constraints.bans, **bans})
                case Inexact(detail, is_final) if candidate.is_lowered:
                    misses = constraints.precision_misses + 1
                    constraints = dataclasses.replace(
                        constraints, precision_misses=misses, precision_failure=detail if is_final else None
                    )
                case _:
                    raise SeamlineError(
                        f"Seamline has no repair for {type(finding).__name__}. Please report this."
                    )
        return self._replan(candidate.placement, constraints, records)

    def finish(self, candidate: Candidate) -> Candidate:
        if self._tried:
            self._cache.put(self._records)
        repairs = [record.repair for record in self._records]
        return dataclasses.replace(candidate, repairs=repairs, reproducers=self._reproducers)

    def _diagnose(
        self, fault: EngineFault, constraints: Constraints, earlier: Sequence[RepairRecord]
    ) -> RepairRecord:
        job, partition, result = self._job, fault.partition, fault.result
        job.log.say(f"Repairing {partition.id}: {result.error[:200]}")
        self._budget = self._budget or Budget(job.options.repair_budget, self._engines)
        start, builds, trials = time.monotonic(), self._engines.builds, Trials(job, fault, self._budget)
        names, nodes = tuple(map(name_of, partition.group.nodes)), fault.nodes
        attempt = (names, partition.analysed.basis.tightness, len(constraints.keep_fp32), partition.precision)
        number, is_spent, repeated = len(earlier) + 1, False, None
        try:
            self._budget.check()
            if attempt in self._tried:
                remedy = give_up(fault, nodes)
            elif (rule := _rule_for_the_same_error(fault, earlier)) and (
                repeated := repeat_rewrite(rule, trials)
            ):
                remedy, nodes = repeated
            else:
                exhausted = result.fault in ("timeout", "memory")
                # A misreading is told in our own words, which name where it shows and not where it begins.
                hints = "" if result.fault == "misread" else result.error
                cause = locate(nodes, hints, trials.reproduces, exhausted=exhausted)
                nodes = cause.nodes
                remedy = choose(cause, trials)
        except BudgetSpentError:
            remedy, is_spent = give_up(fault, nodes, is_spent=True), True
        self._tried.add(attempt)
        job.log.say(remedy.detail)
        repair = Repair(
            fault=result.fault or "error",
            error=result.error[:4000],
            nodes=tuple(dict.fromkeys(map(uploaded_name, nodes))),
            action=remedy.action,
            detail=remedy.detail,
            builds=self._engines.builds - builds,
            seconds=round(time.monotonic() - start, 2),
            budget_spent=is_spent,
            reproducer=f"reproducer-{number}.onnx" if number <= _MOST_REPRODUCERS and not repeated else None,
        )
        cause_names = tuple(map(name_of, nodes))
        return RepairRecord(
            executor=partition.group.executor,
            precision=partition.precision,
            partition=names,
            cause=cause_names,
            remedy=remedy,
            repair=repair,
        )

    def _replan(
        self, placement: Placement, constraints: Constraints, records: Sequence[RepairRecord]
    ) -> Placement:
        job, analysed = self._job, placement.analysed
        self._records += records
        for record in records:
            remedy = record.remedy
            if record.repair.reproducer is not None:
                self._reproducers[record.repair.reproducer] = reproducer(record, analysed)
            bans = {(record.executor, name): refusal for name, refusal in remedy.bans.items()}
            constraints = dataclasses.replace(
                constraints,
                bans={**constraints.bans, **bans},
                apart=constraints.apart | remedy.apart,
                keep_fp32={**constraints.keep_fp32, **remedy.keep_fp32},
            )
            rules = [rule for rule in rules_for(job, "failed", "refused") if rule.name == remedy.rule]
            analysed, _ = analysed.rewritten(job, rules, set(remedy.rewritten))
            if remedy.tightness > analysed.basis.tightness:
                analysed = analysed.tightened(job, remedy.tightness)
        # New boundaries rest on inference, so hold it to real runs first.
        if (constraints.bans or constraints.apart) and not analysed.observations:
            analysed = analysed.observed(job, self._reference.result())
        return place(job, analysed, constraints)


def _rule_for_the_same_error(fault: EngineFault, earlier: Sequence[RepairRecord]) -> str | None:
    """It spares a search, in which another fault of a large partition can hide this one."""
    for record in earlier:
        repair, is_same_backend = record.repair, record.executor == fault.partition.group.executor
        is_alike = is_same_backend and repair.fault == fault.result.fault == "error"
        if record.remedy.rule and is_alike and is_same_error(repair.error, fault.result.error):
            return record.remedy.rule
    return None
