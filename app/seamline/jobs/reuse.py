"""Answering a job with the result of an earlier one like it."""

from __future__ import annotations

import time
from pathlib import Path

from seamline.errors import DamagedFileError, NotFoundError
from seamline.pipeline.source import digest
from seamline.report.files import RENDERINGS, write_reports
from seamline.reuse.key import result_key
from seamline.reuse.report import reused_report
from seamline.schema.config import PipelineConfig
from seamline.schema.job import Artifact, Worker
from seamline.schema.options import Options
from seamline.schema.report import Report
from seamline.store import Store
from seamline.store.dispatch import Claim


def claim_key(claim: Claim, worker: Worker, config: PipelineConfig) -> str | None:
    """Covers project, model, samples and options, and what is particular to this worker and its GPUs."""
    if claim.request_key is None:
        return None
    used = Options.parse(claim.job.options).all_backends
    backends = {backend.name: backend.version for backend in worker.backends if backend.name in used}
    request = digest(claim.request_key, {target: gpu.model_dump() for target, gpu in claim.devices.items()})
    return result_key(request, worker.versions, backends, worker.device, config)


def reuse(store: Store, claim: Claim, key: str, output: Path) -> tuple[str, Report, list[Artifact]] | None:
    """Write this job's reports. Returns the earlier job's id, the report, and the shared artifacts."""
    began = time.monotonic()
    earlier = store.results.find(claim.project, key)
    if earlier is None:
        return None
    try:
        shared = [one for one in store.jobs.artifacts(claim.project, earlier) if one.name not in RENDERINGS]
        report = store.jobs.report(claim.project, earlier)
    except (NotFoundError, DamagedFileError):
        return None
    if not store.blobs.keep(claim.project, {one.sha256 for one in shared}, job_id=claim.job.id):
        return None
    report = reused_report(report, f"job {earlier}", claim.job.model_name, time.monotonic() - began)
    report = report.model_copy(update={"job_id": claim.job.id, "labels": claim.job.labels})
    write_reports(report, output)
    return earlier, report, shared
