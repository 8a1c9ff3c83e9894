"""Answering a job with the result of an earlier one like it."""

from __future__ import annotations

import time
from pathlib import Path

from seamline.errors import DamagedFileError, NotFoundError
from seamline.report.files import RENDERINGS, write_reports
from seamline.schema.config import PipelineConfig
from seamline.schema.job import Artifact, Worker
from seamline.schema.options import Options
from seamline.schema.report import Report
from seamline.store import Store
from seamline.store.queue import Claim
from seamline.store.submissions import digest


def result_key(claim: Claim, worker: Worker, config: PipelineConfig) -> str | None:
    """Covers the project, model, samples and options, and all that is particular to this worker."""
    if claim.request_key is None:
        return None
    used = Options.parse(claim.job.options).backends
    backends = {backend.name: backend.version for backend in worker.backends if backend.name in used}
    device = worker.device and worker.device.model_dump()
    return digest(claim.request_key, worker.versions, backends, device, config.model_dump(mode="json"))


def is_repeatable(report: Report) -> bool:
    """False where bad luck may have shaped the result, so that another run could do better."""
    unlucky = any(repair.fault in ("crash", "timeout", "memory") for repair in report.repairs)
    hurried = any(fallback.reason == "repair_budget" for fallback in report.fallbacks)
    return report.failure is None and not unlucky and not hurried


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
    if not store.blobs.keep(claim.project, *(artifact.sha256 for artifact in shared)):
        return None
    note = (
        f"The result of job {earlier} was reused: it had the same model, samples, options and versions. "
        "Nothing was built, verified or measured again. Set cache to false to run it all."
    )
    report = report.model_copy(
        update={
            "model_name": claim.job.model_name,
            "reused": tuple(partition.id for partition in report.partitions if partition.engine),
            "notes": (*report.notes, note),
            "timings": {"reuse": round(time.monotonic() - began, 3)},
        }
    )
    write_reports(report, output)
    return earlier, report, shared
