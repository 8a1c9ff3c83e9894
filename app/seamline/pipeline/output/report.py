"""Putting the report together, holding it to the gates, and writing it."""

from __future__ import annotations

from seamline.errors import VerificationError
from seamline.graph.describe import with_dependence
from seamline.graph.save import save
from seamline.pipeline.candidate import Candidate
from seamline.pipeline.job import Job
from seamline.pipeline.output.baseline import compare_with_baseline
from seamline.pipeline.output.package import Packager
from seamline.pipeline.output.partitions import account_for
from seamline.pipeline.output.summary import summarise
from seamline.pipeline.planning.analysed import AnalysedGraph
from seamline.pipeline.provenance import toolchains, versions
from seamline.report.files import write_reports
from seamline.schema.device import slowest
from seamline.schema.report import Failure, Report


def write_report(
    job: Job, first: AnalysedGraph, candidate: Candidate, packager: Packager | None = None
) -> Report:
    """`first` is the graph before any rewrite. Without `packager`, only reports are written."""
    placement, partitions = candidate.placement, candidate.partitions
    verification = candidate.verification.model_copy(update={"level": candidate.level})
    for backend in job.backends.values():
        backend.after_partitioning(placement.plan)
    for partition in partitions:
        job.log.warn(partition.warnings)
    job.log.note(*candidate.notes)
    for name, model in candidate.reproducers.items():
        save(model, job.task.output / name)
    account, failure = account_for(job, placement, partitions), None
    entries = tuple(
        p.model_copy(update={"verification": candidate.verified.get(p.id)}) for p in account.partitions
    )
    compared = None
    if candidate.has_failed:
        # What is known to be wrong is not handed back.
        failure = Failure(code=VerificationError.code, detail=verification.detail)
    elif packager is not None:
        entries = packager.finish(candidate, entries, verification)
        compared = compare_with_baseline(job, packager.reference.result())
    timed = candidate.engine_measurements
    report = Report(
        kind=job.options.kind,
        provisional=not job.compiles,
        failure=failure,
        summary=summarise(job, account, partitions),
        job_id=job.task.job_id,
        labels=job.task.labels,
        model_name=job.task.model_name,
        source_sha256=job.source_sha256,
        model=with_dependence(job.inspection, first.analysis).description,
        options=job.options.model_dump(mode="json"),
        versions=versions(job),
        toolchains=toolchains(job, job.options.targets),
        partitions=tuple(p.model_copy(update={"measurement": slowest(timed.get(p.id, ()))}) for p in entries),
        fallbacks=account.fallbacks,
        unused_nodes=account.unused_nodes,
        shapes=first.analysis.findings(),
        rewrites=placement.analysed.rewrites,
        repairs=tuple(candidate.repairs),
        precision=account.precision.model_copy(update={"quantisation": candidate.quantisation}),
        verification=verification,
        measurement=slowest(candidate.measurements),
        measurements=tuple(candidate.measurements),
        baseline_outputs=compared,
        artifact_bytes={path.name: path.stat().st_size for path in sorted(job.task.output.iterdir())},
        reused=tuple(partition.id for partition in partitions if partition.reused),
        notes=job.log.notes,
        timings=job.log.timings(),
    )
    report = job.task.gated(report)
    write_reports(report, job.task.output)
    return report
