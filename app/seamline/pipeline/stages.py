"""The way of a model, from a file to artifacts and a report."""

from __future__ import annotations

from collections.abc import Callable

from seamline.graph.collector import collector_paused
from seamline.graph.edges import name_of
from seamline.pipeline.builder import LocalBuilder
from seamline.pipeline.conclude import conclude
from seamline.pipeline.forge import Forge
from seamline.pipeline.job import open_job
from seamline.pipeline.journal import Journal
from seamline.pipeline.observe import Watch, to_observe
from seamline.pipeline.package import package
from seamline.pipeline.parts import make_parts
from seamline.pipeline.placement import Constraints, Layout, place, require_full, rewrite
from seamline.pipeline.proof import open_forge, prove
from seamline.pipeline.reduce import reduce_precision
from seamline.pipeline.reference import Reference
from seamline.pipeline.repair import Healed, heal
from seamline.pipeline.study import Study
from seamline.pipeline.task import Builder, Cache, Task
from seamline.pipeline.verifier import Verifier
from seamline.schema.progress import Progress
from seamline.schema.report import Report, Verification

_NOT_RUN = Verification(outcome="impossible", detail="A plan neither builds nor runs the model.")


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
        layout = _arrange(first)
        if not job.compiles:
            return conclude(first, Healed(layout, make_parts(require_full(layout)), ()), _NOT_RUN)
        layout, reference = _profile(first, layout)

    journal.enter("build", "Building")
    with open_forge(job, reference, local, builder, cache) as forge, Verifier(job, reference) as verifier:
        healed = heal(layout, forge, verifier)
        healed, verification, measured = prove(healed, forge, lambda built: _settle(built, forge, verifier))
    return conclude(
        first,
        healed,
        verification,
        measured,
        lambda partitions: package(job, healed.parts, partitions, verification, forge, reference),
    )


def _arrange(study: Study) -> Layout:
    study.job.journal.enter("rewrite", "Asking the backend what it takes")
    study = rewrite(study)
    study.job.journal.enter("partition", "Partitioning")
    return place(study, Constraints())


def _profile(first: Study, layout: Layout) -> tuple[Layout, Reference]:
    """Where a run could tell more than inference, or a cut rests on inference, the model is observed."""
    study, groups = layout.study, layout.plan.groups
    if len(groups) <= 1 and not study.analysis.lost_at:
        return layout, Reference(first.job, first.analysis, first.bounds, Watch())
    first.job.journal.enter("profile", "Running the model to see its inner shapes")
    watch = to_observe(study.analysis)
    boundary = [name_of(value) for group in groups for value in group.outputs]
    reference = Reference(
        first.job, first.analysis, first.bounds, Watch([*watch.tensors, *boundary], watch.shapes)
    )
    seen = study.observed(reference)
    return _arrange(seen) if study.analysis.lost_at else place(seen, Constraints()), reference


def _settle(healed: Healed, forge: Forge, verifier: Verifier) -> tuple[Healed, Verification]:
    """Bring the parts to the job's precision, and verify them on the CPU."""
    if healed.layout.study.job.options.precision == "fp32" or not healed.parts:
        return healed, verifier.finish(healed.parts)
    parts, verification = reduce_precision(healed.parts, forge, verifier.reference)
    return Healed(healed.layout, parts, healed.repairs), verification
