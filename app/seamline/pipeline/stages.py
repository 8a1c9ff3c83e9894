"""The way of a model, from a file to artifacts and a report."""

from __future__ import annotations

from collections.abc import Callable

from seamline.graph.collector import collector_paused
from seamline.pipeline.builder import LocalBuilder
from seamline.pipeline.conclude import NOT_RUN, conclude
from seamline.pipeline.forge import Forge
from seamline.pipeline.job import open_job
from seamline.pipeline.journal import Journal
from seamline.pipeline.parts import make_parts
from seamline.pipeline.placement import Constraints, Layout, place, rewrite
from seamline.pipeline.proof import Measured, open_forge, prove
from seamline.pipeline.reduce import reduce_precision
from seamline.pipeline.reference import Reference
from seamline.pipeline.repair import Healed, heal
from seamline.pipeline.study import Study
from seamline.pipeline.task import Builder, Cache, Task
from seamline.pipeline.verify import verify
from seamline.schema.progress import Progress
from seamline.schema.report import Report, Verification


def run(
    task: Task,
    local: LocalBuilder,
    *,
    builder: Builder | None = None,
    cache: Cache | None = None,
    on_progress: Callable[[Progress], None] | None = None,
) -> Report:
    """Runs in the calling process; `isolated.Runner` runs it in a child.

    `local` parses and makes the trial builds of repairs. `builder`, if given, makes the engines.
    """
    journal = Journal(on_progress)
    with collector_paused():
        job, model = open_job(task, local.child, journal)
        first = Study.first(job, model)
        if not job.compiles:
            layout = _partition(first, None)
            return conclude(first, Healed(layout, make_parts(layout), ()), NOT_RUN, None, Measured())
        reference = Reference(job, first.analysis, first.bounds)
        layout = _partition(first, reference)

    journal.enter("build", "Building")
    with open_forge(job, reference, local, builder, cache) as forge:
        healed = heal(layout, forge, reference)
        healed, verification, measured = prove(healed, forge, lambda built: _settle(built, forge, reference))
    return conclude(first, healed, verification, forge, measured)


def _settle(healed: Healed, forge: Forge, reference: Reference) -> tuple[Healed, Verification]:
    """Bring the parts to the job's precision, and verify them on the CPU."""
    job = healed.layout.study.job
    if job.options.precision == "fp32" or not healed.parts:
        job.journal.enter("verify", f"Verifying on {len(reference.runs)} inputs")
        return healed, verify(job, healed.parts, reference)
    parts, verification = reduce_precision(healed.parts, forge, reference)
    return Healed(healed.layout, parts, healed.repairs), verification


def _partition(study: Study, reference: Reference | None) -> Layout:
    """Where a run could tell more than inference, or a cut rests on inference, the model is observed."""
    journal = study.job.journal
    if reference is not None and study.analysis.lost_at:
        study = study.observed(reference)
    journal.enter("rewrite", "Asking the backend what it takes")
    study = rewrite(study)
    if reference is not None and study.has_unknowns:
        journal.enter("profile", "Bounding the inner shapes")
        study = study.observed(reference)
    journal.enter("partition", "Partitioning")
    layout = place(study, Constraints())
    if reference is not None and len(layout.plan.groups) > 1 and not study.is_observed:
        journal.enter("profile", "Bounding the inner shapes")
        layout = place(study.observed(reference), Constraints())
    return layout
