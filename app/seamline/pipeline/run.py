"""The stages of a job, in order."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from seamline.collector import collector_paused
from seamline.pipeline.build.engines import EngineBuilder
from seamline.pipeline.build.local import LocalBuilder
from seamline.pipeline.candidate import Candidate, Step
from seamline.pipeline.checks import open_checks
from seamline.pipeline.checks.graphs import GraphCheck
from seamline.pipeline.checks.networks import NetworkCheck
from seamline.pipeline.digests import Digests
from seamline.pipeline.job import Job, open_job
from seamline.pipeline.output.chosen import attempt, publish
from seamline.pipeline.output.package import Packager
from seamline.pipeline.output.report import write_report
from seamline.pipeline.planning.analysed import AnalysedGraph
from seamline.pipeline.planning.partitions import cut, settled
from seamline.pipeline.planning.placement import Placement, plan, to_watch, with_observed_shapes
from seamline.pipeline.precision import STRATEGIES
from seamline.pipeline.precision.half import HalfPrecision
from seamline.pipeline.progress import JobLog
from seamline.pipeline.reference.observe import Watch
from seamline.pipeline.reference.runs import Reference
from seamline.pipeline.repair.records import RepairCache
from seamline.pipeline.repair.repairer import Repairer
from seamline.pipeline.shared import SharedWork
from seamline.pipeline.task import Builder, Cache, Gpus, Task
from seamline.report.choice import choose
from seamline.schema.progress import Progress
from seamline.schema.report import Report


def run(
    task: Task,
    local: LocalBuilder,
    *,
    builder: Builder | None = None,
    cache: Cache | None = None,
    gpus: Gpus | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    on_digest: Callable[[Path, str], None] | None = None,
) -> Report:
    """Runs in the calling process; `entry.process.Runner` runs it in a child.

    `local` parses and makes the trial builds of repairs. `builder`, if given, makes the engines.
    `gpus` executes them, if `task.gpus` is given.
    """
    with collector_paused():
        job, model = open_job(task, local.child, JobLog(on_progress), Digests(on_digest), gpus)
        analysed = AnalysedGraph.of(job, model)
        if not job.compiles:
            placement = plan(job, analysed)
            return write_report(job, analysed, Candidate(placement, cut(job, placement)))

    with contextlib.closing(SharedWork(job, analysed, cache)) as shared:
        make = functools.partial(make_result, shared, local, builder, cache)
        if not job.candidates:
            return make(job)
        attempts = [attempt(job, number, make) for number in range(len(job.candidates))]
    return publish(job, attempts, choose([each.result for each in attempts]))


def make_result(
    shared: SharedWork, local: LocalBuilder, builder: Builder | None, cache: Cache | None, job: Job
) -> Report:
    """For one set of options: plan, profile, compile, package and report."""
    job = shared.with_backends(job)
    engines = EngineBuilder(job, local, builder, cache)
    with contextlib.ExitStack() as stack:
        stack.callback(engines.wait_for_cache)
        placement = shared.placement(job, lambda: _plan_and_profile(job, shared, engines))
        reference = shared.reference(to_watch(placement))
        packager = stack.enter_context(contextlib.closing(Packager(job, engines, reference)))
        lower = STRATEGIES[job.precision](job, reference, shared.half_work, shared.calibrator)
        graphs = GraphCheck(job, reference, shared.beside, NetworkCheck(job, reference, engines))
        candidate = compile_candidate(job, placement, reference, lower, engines, graphs, packager.draft)
        return write_report(job, shared.analysed, candidate, packager)


def _plan_and_profile(job: Job, shared: SharedWork, engines: EngineBuilder) -> Placement:
    with collector_paused():
        placement = plan(job, shared.analysed)
    if (watch := to_watch(placement)) == Watch():
        return placement
    reference = shared.reference(watch)
    # The local builder's process also parses, which planning needs it for.
    if not engines.uses_child:
        _build_early(job, placement, engines)
    return with_observed_shapes(job, placement, reference)


def compile_candidate(
    job: Job,
    placement: Placement,
    reference: Future[Reference],
    lower: Step,
    engines: EngineBuilder,
    graphs: GraphCheck,
    draft: Callable[[Candidate], None],
) -> Candidate:
    """Cut, lower, build and check; turn any findings into constraints on the plan, and go round again."""
    if isinstance(lower, HalfPrecision) and job.works_ahead and not engines.uses_child:
        lower.begin = engines.start
    repairer = Repairer(job, placement, reference, engines)
    placement = repairer.recall(placement)
    with open_checks(job, reference, engines, graphs) as checks:
        while True:
            job.log.enter("build", "Building")
            candidate = lower(Candidate(placement, cut(job, placement)))
            with graphs.started(candidate):
                for check in checks:
                    draft(candidate)
                    candidate = check(candidate)
                    if candidate.findings:
                        break
            if not candidate.findings:
                return repairer.finish(candidate)
            placement = repairer.repair(candidate)


def _build_early(job: Job, placement: Placement, engines: EngineBuilder) -> None:
    """Begin the engines that no run, precision or known repair will change."""
    if job.works_ahead and job.precision == "fp32" and not job.options.require_full:
        engines.start(RepairCache(job, placement, engines).needing_none(settled(job, placement)))
