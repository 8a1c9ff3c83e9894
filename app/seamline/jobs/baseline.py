"""Fetching what a job is gated against."""

from __future__ import annotations

from pathlib import Path

from seamline.pipeline.task import Baseline
from seamline.schema.artifacts import PARTITIONED, PARTITIONED_FILES
from seamline.schema.job import Job
from seamline.schema.options import Options
from seamline.store import Store


def fetch_baseline(store: Store, project: str, job: Job, folder: Path) -> Baseline | None:
    """Its model is only copied into `folder`, for the pipeline's child to open."""
    if job.baseline_id is None:
        return None
    model = None
    if Options.parse(job.options).compares_outputs:
        folder.mkdir(exist_ok=True)
        for artifact in store.jobs.artifacts(project, job.baseline_id):
            if artifact.name in PARTITIONED_FILES:
                store.blobs.fetch(project, artifact.sha256, folder / artifact.name)
                model = folder / PARTITIONED
    report = store.jobs.report(project, job.baseline_id)
    return Baseline(name=job.baseline_release or job.baseline_id, report=report, model=model)
