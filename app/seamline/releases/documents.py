"""A release and its provenance, as they are written when it is made."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from seamline.errors import ConflictError, NotFoundError
from seamline.report.diff import figures
from seamline.schema.accuracy import OutputAccuracy
from seamline.schema.job import Artifact, Job
from seamline.schema.release import LeastAccuracy, Release, ReleaseProvenance, SourceFile
from seamline.schema.report import Report
from seamline.store import Store
from seamline.store.sources import Datasets, Models


@dataclass(frozen=True)
class Compile:
    """A job that can be released."""

    job: Job
    report: Report
    artifacts: tuple[Artifact, ...]
    model: SourceFile
    samples: SourceFile | None
    calibration: SourceFile | None

    @classmethod
    def read(cls, store: Store, project: str, job_id: str) -> Compile:
        job = store.jobs.get(project, job_id)
        if job.kind != "compile":
            raise ConflictError(f"Job {job.id} is a plan, which builds nothing. Release a compile.")
        if job.state != "succeeded":
            why = f" {job.error.detail}" if job.error else "" if job.ended else " Wait for it."
            raise ConflictError(
                f"Only a job that succeeded can be released, and this one is {job.state}.{why}"
            )
        samples, calibration = (
            None if id is None else _source(store.datasets, project, id)
            for id in (job.dataset_id, job.calibration_dataset_id)
        )
        model = _source(store.models, project, job.model_id).model_copy(update={"name": job.model_name})
        report, artifacts = store.jobs.report(project, job.id), store.jobs.artifacts(project, job.id)
        return cls(job, report, artifacts, model, samples, calibration)

    def release(self, name: str, version: int, actor: str, at: datetime) -> Release:
        compared = self.report.baseline_outputs
        return Release(
            name=name,
            version=version,
            job_id=self.job.id,
            labels=self.job.labels,
            model_id=self.job.model_id,
            model_name=self.job.model_name,
            dataset_id=self.job.dataset_id,
            calibration_dataset_id=self.job.calibration_dataset_id,
            figures=figures(self.report),
            accuracy=_least(self.report.verification.accuracy),
            baseline=self.job.baseline_release or self.job.baseline_id,
            baseline_accuracy=_least(compared.accuracy) if compared and compared.samples else None,
            artifacts=self.artifacts,
            created_by=actor,
            created_at=at,
        )

    def provenance(self, release: Release) -> ReleaseProvenance:
        options = json.dumps(self.report.options, sort_keys=True, separators=(",", ":"))
        return ReleaseProvenance(
            **{name: value for name, value in release if name in ReleaseProvenance.model_fields},
            submitted_by=self.job.submitted_by,
            reused_from=self.job.reused_from,
            model=self.model,
            samples=self.samples,
            calibration=self.calibration,
            options=self.report.options,
            options_sha256=hashlib.sha256(options.encode()).hexdigest(),
            versions=self.report.versions,
            toolchains=self.report.toolchains,
        )


def _source(sources: Models | Datasets, project: str, id: str) -> SourceFile:
    try:
        found = sources.get(project, id)
    except NotFoundError:
        raise ConflictError(
            f"A release keeps its job's {sources.noun}, and that one ({id}) was deleted. "
            "Upload the same file again."
        ) from None
    return SourceFile(name=found.name, sha256=found.id, size=found.size)


def _least(outputs: Sequence[OutputAccuracy]) -> LeastAccuracy:
    found = {name: [getattr(output, name) for output in outputs] for name in LeastAccuracy.model_fields}
    return LeastAccuracy(
        **{name: min((x for x in values if x is not None), default=None) for name, values in found.items()}
    )
