"""Putting the report together, holding it to the gates, and writing it."""

from __future__ import annotations

from seamline.errors import VerificationError
from seamline.graph.describe import with_dependence
from seamline.pipeline.output.package import Packer
from seamline.pipeline.output.partitions import account_for
from seamline.pipeline.output.summary import summarise
from seamline.pipeline.planning.analysed import Study
from seamline.pipeline.proof import Measured
from seamline.pipeline.provenance import toolchains, versions
from seamline.pipeline.repair import Healed
from seamline.report.files import write_reports
from seamline.report.gates import with_gates
from seamline.schema.report import Failure, Report, Verification


def conclude(
    first: Study,
    healed: Healed,
    verification: Verification,
    measured: Measured | None = None,
    packer: Packer | None = None,
) -> Report:
    """`first` is the study of the graph before any rewrite. Without `packer`, only reports are written."""
    layout, parts, job = healed.layout, healed.parts, first.job
    for backend in job.backends.values():
        backend.after_partitioning(layout.plan)
    for part in parts:
        job.journal.warn(part.warnings)
    measured = measured or Measured()
    account = account_for(layout, parts)
    timed = (
        p.model_copy(update={"measurement": measured.by_partition.get(p.id)}) for p in account.partitions
    )
    partitions, failure = tuple(timed), None
    if verification.outcome == "failed":
        # What is known to be wrong is not handed back.
        failure = Failure(code=VerificationError.code, detail=verification.detail)
    elif packer is not None:
        partitions = packer.finish(parts, partitions, verification)
    report = Report(
        kind=job.options.kind,
        provisional=not job.compiles,
        failure=failure,
        summary=summarise(job, account, parts),
        model_name=job.task.model_name,
        source_sha256=job.source_sha256,
        model=with_dependence(job.inspection, first.analysis).description,
        options=job.options.model_dump(mode="json"),
        versions=versions(job),
        toolchains=toolchains(job, job.options.targets),
        partitions=partitions,
        fallbacks=account.fallbacks,
        unused_nodes=account.unused_nodes,
        shapes=first.analysis.findings(),
        rewrites=layout.study.rewrites,
        repairs=healed.repairs,
        precision=account.precision,
        verification=verification,
        measurement=measured.whole,
        artifact_bytes={path.name: path.stat().st_size for path in sorted(job.task.output.iterdir())},
        reused=tuple(part.id for part in parts if part.reused),
        notes=job.journal.notes,
        timings=job.journal.timings(),
    )
    report = with_gates(report, job.options.gates, job.task.baseline)
    write_reports(report, job.task.output)
    return report
