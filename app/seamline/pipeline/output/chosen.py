"""Making each candidate apart from the others, and then making one of them the job's result."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from seamline.errors import (
    BackendUnavailableError,
    BuildError,
    ChildError,
    ExecutionError,
    InputError,
    NotFullyCompiledError,
)
from seamline.pipeline.job import Job, job_for_candidate
from seamline.pipeline.task import candidate_output
from seamline.report.choice import name_of, result_of
from seamline.report.files import write_reports
from seamline.schema.report import CandidateResult, Choice, Failure, Report

# Any other error, like a full disk or a cancellation, is the whole job's.
_OF_ONE_CANDIDATE = (
    InputError,
    BackendUnavailableError,
    BuildError,
    ExecutionError,
    NotFullyCompiledError,
    ChildError,
)


@dataclass(frozen=True)
class Attempt:
    """Plain data, and a folder with what a job of this one candidate would have written."""

    result: CandidateResult
    report: Report | None
    folder: Path


def attempt(job: Job, number: int, make: Callable[[Job], Report]) -> Attempt:
    own, began = job.candidates[number].own, time.monotonic()
    output = candidate_output(job.task.workspace, number)
    log = job.log.for_candidate(name_of(own), number, len(job.candidates))
    made: Report | Failure
    try:
        made = make(job_for_candidate(job, number, output, log))
    except _OF_ONE_CANDIDATE as error:
        made = Failure.of(error)
    result = result_of(own, made, time.monotonic() - began)
    if result.failure is not None:
        log.say(f"It does not serve. {result.failure.detail[:300]}")
    return Attempt(result, made if isinstance(made, Report) else None, output)


def publish(job: Job, attempts: Sequence[Attempt], choice: Choice) -> Report:
    """Raises the error of the first candidate if none got as far as a report."""
    chosen = attempts[choice.candidate]
    if chosen.report is None:
        assert chosen.result.failure is not None
        raise chosen.result.failure.to_error()
    job.log.enter("package", choice.detail)
    for name in chosen.report.artifact_bytes:
        shutil.move(chosen.folder / name, job.task.output / name)
        job.digests.moved(chosen.folder / name, job.task.output / name)
    results = tuple(each.result for each in attempts)
    update = {"candidates": results, "choice": choice, "timings": job.log.timings()}
    write_reports(report := chosen.report.model_copy(update=update), job.task.output)
    return report
