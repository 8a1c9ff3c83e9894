"""One worker's run of a job, or of one of its candidates."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dbos import DBOS

from seamline.errors import DiskFullError, JobCancelledError, QuotaError, TimeLimitError
from seamline.jobs.context import WorkerContext
from seamline.jobs.fleet import DesertedError
from seamline.jobs.job_process import JobProcess, KeptProcesses
from seamline.jobs.journal import Journal
from seamline.jobs.retry import RetryPolicy, Stop, retry_forever
from seamline.jobs.reuse import claim_key, reuse
from seamline.jobs.steps import failure_of
from seamline.pipeline.entry.process import Services
from seamline.pipeline.task import candidate_output
from seamline.report.choice import MadeCandidate, choose, with_choice
from seamline.report.files import RENDERINGS, write_reports
from seamline.reuse.report import is_repeatable
from seamline.schema.base import Frozen
from seamline.schema.job import Artifact
from seamline.schema.report import Report
from seamline.store.database import outages
from seamline.store.dispatch import Claim
from seamline.store.metrics import Counter
from seamline.store.objects import translated
from seamline.store.results import Result
from seamline.store.workflows import candidate_id

logger = logging.getLogger(__name__)


class _StoredCandidate(Frozen):
    made: MadeCandidate
    artifacts: tuple[Artifact, ...]
    key: str | None
    """That of a whole result from the worker that made it."""
    counters: tuple[Counter, ...]


class Attempt:
    def __init__(self, context: WorkerContext, kept: KeptProcesses, claim: Claim, stop: Stop) -> None:
        self._context, self._store, self._kept, self._claim = context, context.store, kept, claim
        self._abandoned, self._cancel = stop.abandoned, stop.cancel
        self._retrying = context.retrying(stop.cancel)
        self._journal = Journal(context.store, claim)
        self._key = claim_key(claim, context.worker, context.store.settings.pipeline_config())
        self._cleanup = contextlib.ExitStack()
        self._goes_on = False
        self._named = {"job_id": claim.job.id, "project": claim.project}

    def run(self, work: Callable[[Attempt], Result | None]) -> None:
        """Ends the job, unless `work` gives None. Cleaning up comes after that, so nobody waits for it."""
        claim, seconds = self._claim, self._store.settings.job_seconds
        # The child's own limit covers neither the fetching nor the storing of files.
        alarm = threading.Timer(seconds, self._cancel.set)
        alarm.daemon = True
        alarm.start()
        with self._cleanup:
            try:
                with self._journal, outages():
                    result = work(self)
                self._goes_on = result is None
            except DesertedError as error:
                hand_back = self._store.dispatch.hand_back
                retry_forever(self._abandoned)(hand_back, claim.workflow_id, claim.worker_id, error.detail)
                return
            except JobCancelledError:
                detail = f"The job was stopped at its time limit of {seconds:g} s (SEAMLINE_JOB_SECONDS)."
                result = Result(error=failure_of(TimeLimitError(detail)))
            except Exception as error:
                self._cleanup.close()
                result = Result(error=failure_of(error))
            finally:
                alarm.cancel()
            if result is not None and not self._abandoned.is_set():
                self._publish(result)

    def job(self) -> Result | None:
        """None: its candidates are in the queue, and the last of them ends it."""
        logger.info("Job started.", extra=self._named)
        lookups = []
        if self._key is not None:
            output = self._cleanup.enter_context(self._context.workspace.folder())
            if found := self._retrying(reuse, self._store, self._claim, self._key, output):
                earlier, report, shared = found
                self._journal.add(f"Reusing the result of job {earlier}.")
                artifacts, hit = (*shared, *self._store_files(output, {})), Counter("cache_hits", "job")
                return Result(None, report.summary, artifacts, None, earlier, (hit, *_stages(report)))
            lookups.append(Counter("cache_misses", "job"))
        with self._process() as (process, services):
            if process.task.options.chooses and process.task.options.kind == "compile":
                precisions = process.runner.list_candidates(process.task, **services)
                self._retrying(self._store.dispatch.add_candidates, self._claim, precisions)
                return None
            report = process.runner.run(process.task, **services)
        artifacts = self._store_files(process.task.output, process.digests)
        return self._result(report, artifacts, self._key, [*lookups, *process.take_lookups()])

    def candidate(self, number: int, count: int) -> Result | None:
        """None: other candidates are still to come."""
        if not DBOS.get_all_events(self._claim.workflow_id):
            DBOS.set_event("made", self._make(number).model_dump_json())
        events = (DBOS.get_all_events(candidate_id(self._claim.job.id, n)) for n in reversed(range(count)))
        made = [
            _StoredCandidate.model_validate_json(each["made"]) for each in itertools.takewhile(bool, events)
        ]
        return self._choose(made[::-1]) if len(made) == count else None

    def _make(self, number: int) -> _StoredCandidate:
        with self._process() as (process, services):
            made = process.runner.make_candidate(process.task, number, **services)
        artifacts = self._store_files(candidate_output(process.task.workspace, number), process.digests)
        return _StoredCandidate(
            made=made, artifacts=artifacts, key=self._key, counters=process.take_lookups()
        )

    def _choose(self, candidates: list[_StoredCandidate]) -> Result:
        choice = choose([each.made.result for each in candidates])
        chosen = candidates[choice.candidate]
        stored = {artifact.name: artifact for artifact in chosen.artifacts}
        if "report.json" not in stored:
            return Result(error=chosen.made.result.failure)
        self._journal.add(choice.detail)
        own = self._retrying(self._store.blobs.read, self._claim.project, stored["report.json"].sha256)
        report = with_choice(Report.model_validate_json(own), [each.made for each in candidates], choice)
        output = self._cleanup.enter_context(self._context.workspace.folder())
        write_reports(report, output)
        artifacts = (
            *(a for a in chosen.artifacts if a.name not in RENDERINGS),
            *self._store_files(output, {}),
        )
        key = chosen.key if all(each.key == chosen.key for each in candidates) else None
        lookups = [counter for each in candidates for counter in each.counters]
        return self._result(
            report, artifacts, key, lookups + [Counter("cache_misses", "job")] * bool(chosen.key)
        )

    def _result(
        self, report: Report, artifacts: tuple[Artifact, ...], key: str | None, lookups: list[Counter]
    ) -> Result:
        # A GPU that did not do its part may only have been out of memory.
        untimed = report.summary.engines and len(report.measurements) < len(self._claim.devices)
        key = key if is_repeatable(report) and not untimed else None
        return Result(report.failure, report.summary, artifacts, key, None, (*lookups, *_stages(report)))

    @contextlib.contextmanager
    def _process(self) -> Iterator[tuple[JobProcess, Services]]:
        process = self._kept.take(self._claim) or JobProcess(self._context, self._claim, self._cancel)
        self._cleanup.callback(lambda: self._kept.keep(process) if self._goes_on else process.close())
        with process.serving(self._claim, self._journal, self._cancel) as services:
            yield process, services

    def _publish(self, result: Result) -> None:
        publish = self._store.results.publish
        try:
            ended = RetryPolicy(self._abandoned)(publish, self._claim, result)
        except (QuotaError, DiskFullError) as error:
            self._cleanup.close()
            result = Result(error=failure_of(error))
            ended = retry_forever(self._abandoned)(publish, self._claim, result)
        if ended:
            logger.info(
                "Job ended: %s.", result.error.code if result.error else "succeeded", extra=self._named
            )

    def _store_files(self, folder: Path, digests: dict[Path, str]) -> tuple[Artifact, ...]:
        def put(path: Path) -> Artifact:
            project, id = self._claim.project, self._claim.job.id
            blob = self._retrying(
                self._store.blobs.put, project, path, digests.get(path), job_id=id, final=True
            )
            return Artifact(name=path.name, size=blob.size, sha256=blob.sha256)

        # A link could lead to any file that this process may read.
        with translated():
            files = [path for path in folder.iterdir() if path.is_file() and not path.is_symlink()]
        with ThreadPoolExecutor(4, thread_name_prefix="artifact") as threads:
            return tuple(threads.map(put, files))


def _stages(report: Report) -> list[Counter]:
    return [Counter("stage_seconds", stage, 1, spent) for stage, spent in report.timings.items()]
