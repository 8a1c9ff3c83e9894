"""The way of a model, from a file to artifacts and a report."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path

from seamline.graph.collector import collector_paused
from seamline.graph.edges import name_of
from seamline.pipeline.build.engines import Forge
from seamline.pipeline.build.local import LocalBuilder
from seamline.pipeline.checks.verifier import Verifier
from seamline.pipeline.digests import Digests
from seamline.pipeline.job import open_job
from seamline.pipeline.output.package import Packer
from seamline.pipeline.output.report import conclude
from seamline.pipeline.planning.analysed import Study
from seamline.pipeline.planning.partitions import make_parts, settled_parts
from seamline.pipeline.planning.placement import Constraints, Layout, place, require_full, rewrite
from seamline.pipeline.progress import Journal
from seamline.pipeline.proof import open_forge, prove
from seamline.pipeline.reduce import reduce_precision
from seamline.pipeline.reference.observe import Watch, to_observe
from seamline.pipeline.reference.runs import Reference
from seamline.pipeline.repair import Healed, Memory, heal
from seamline.pipeline.task import Builder, Cache, Task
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
    on_digest: Callable[[Path, str], None] | None = None,
) -> Report:
    """Runs in the calling process; `isolated.Runner` runs it in a child.

    `local` parses and makes the trial builds of repairs. `builder`, if given, makes the engines.
    """
    journal = Journal(on_progress)
    with contextlib.ExitStack() as stack:
        with collector_paused():
            job, model = open_job(task, local.child, journal, Digests(on_digest))
            first = Study.first(job, model)
            layout = _arrange(first)
            if not job.compiles:
                return conclude(first, Healed(layout, make_parts(require_full(layout)), ()), _NOT_RUN)
            reference = Reference(job, first.analysis, first.bounds, _watch(layout))
            forge = stack.enter_context(open_forge(job, reference, local, builder, cache))
            stack.callback(forge.wait_for_cache)
            if _must_observe(layout):
                layout = _profile(layout, reference, forge)

        journal.enter("build", "Building")
        packer = stack.enter_context(Packer(job, forge, reference))
        verifier = stack.enter_context(Verifier(job, reference))
        healed = heal(layout, forge, verifier, packer.begin)
        packer.begin(healed.parts)
        healed, verification, measured = prove(healed, forge, functools.partial(_settle, forge, verifier))
        return conclude(first, healed, verification, measured, packer)


def _arrange(study: Study) -> Layout:
    study.job.journal.enter("rewrite", "Asking the backend what it takes")
    study = rewrite(study)
    study.job.journal.enter("partition", "Partitioning")
    return place(study, Constraints())


def _must_observe(layout: Layout) -> bool:
    """Where a run could tell more than inference, or a cut rests on inference."""
    return len(layout.plan.groups) > 1 or bool(layout.study.analysis.lost_at)


def _watch(layout: Layout) -> Watch:
    if not _must_observe(layout):
        return Watch()
    watch = to_observe(layout.study.analysis)
    boundary = [name_of(value) for group in layout.plan.groups for value in group.outputs]
    return Watch([*watch.tensors, *boundary], watch.shapes)


def _profile(layout: Layout, reference: Reference, forge: Forge) -> Layout:
    study = layout.study
    study.job.journal.enter("profile", "Running the model to see its inner shapes")
    if forge.can_start_early and not study.analysis.lost_at and (settled := settled_parts(layout)):
        repaired = {name for lesson in Memory(layout, forge).recall() for name in lesson.partition}
        forge.start_early([part for part in settled if repaired.isdisjoint(map(name_of, part.group.nodes))])
    seen = study.observed(reference)
    return _arrange(seen) if study.analysis.lost_at else place(seen, Constraints())


def _settle(forge: Forge, verifier: Verifier, healed: Healed) -> tuple[Healed, Verification]:
    """Bring the parts to the job's precision, and verify them on the CPU."""
    if healed.layout.study.job.options.precision == "fp32" or not healed.parts:
        return healed, verifier.finish(healed.parts)
    parts, verification = reduce_precision(healed.parts, forge, verifier.reference)
    return Healed(healed.layout, parts, healed.repairs), verification
