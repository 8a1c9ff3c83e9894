"""One worker's run of one job."""

from __future__ import annotations

import collections
import contextlib
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from seamline.errors import (
    DamagedFileError,
    DiskFullError,
    JobCancelledError,
    QuotaError,
    SeamlineError,
    TimeLimitError,
    UnavailableError,
)
from seamline.isolation import in_background
from seamline.jobs.baseline import fetch_baseline
from seamline.jobs.cluster_builder import ClusterBuilder
from seamline.jobs.context import WorkerContext
from seamline.jobs.journal import Journal
from seamline.jobs.retry import RetryPolicy, retry_forever
from seamline.jobs.reuse import claim_key, reuse
from seamline.jobs.runners import Runners
from seamline.jobs.shared_build import failure_of
from seamline.jobs.workflows import Workflows
from seamline.pipeline.task import Task
from seamline.reuse.report import is_repeatable
from seamline.schema.job import Artifact
from seamline.schema.options import Options
from seamline.schema.report import Report
from seamline.store.metrics import Counter, Name
from seamline.store.objects import translated
from seamline.store.queue import Claim
from seamline.store.results import Result

logger = logging.getLogger(__name__)


class Attempt:
    def __init__(self, context: WorkerContext, workflows: Workflows, runners: Runners, claim: Claim) -> None:
        self.claim = claim
        self._context = context
        self._store = context.store
        self._workflows = workflows
        self._runners = runners
        self._cancel = threading.Event()
        self._abandoned = threading.Event()
        self._retrying = RetryPolicy(self._cancel, context.store.settings.outage_seconds)
        self._lookups: collections.Counter[tuple[Name, str]] = collections.Counter()
        self._digests: dict[Path, str] = {}

    def abandon(self) -> None:
        """Stop the work and publish nothing: the job was cancelled, or is for another worker to finish."""
        self._abandoned.set()
        self._cancel.set()

    def run(self) -> None:
        job, publish = self.claim.job, self._store.results.publish
        logger.info("Job started.", extra={"job_id": job.id, "project": self.claim.project})
        with contextlib.ExitStack() as cleanup, contextlib.suppress(JobCancelledError):
            result = self._result(cleanup)
            if self._abandoned.is_set():
                return
            try:
                RetryPolicy(self._abandoned)(publish, self.claim, result)
            except (QuotaError, DiskFullError) as error:
                cleanup.close()
                result = Result(error=failure_of(error))
                retry_forever(self._abandoned)(publish, self.claim, result)
            outcome = result.error.code if result.error else "succeeded"
            logger.info("Job ended: %s.", outcome, extra={"job_id": job.id, "project": self.claim.project})

    def _result(self, cleanup: contextlib.ExitStack) -> Result:
        """`cleanup` runs when the result is out, so that nobody waits for it."""
        seconds = self._store.settings.job_seconds
        # The child's own limit covers neither the fetching nor the storing of files.
        alarm = threading.Timer(seconds, self._cancel.set)
        alarm.daemon = True
        alarm.start()
        try:
            with Journal(self._store, self.claim.lease) as journal:
                return self._produce(
                    cleanup.enter_context(self._context.workspace.folder()), journal, cleanup
                )
        except JobCancelledError:
            detail = f"The job was stopped at its time limit of {seconds:g} s (SEAMLINE_JOB_SECONDS)."
            return Result(error=failure_of(TimeLimitError(detail)))
        except Exception as error:
            cleanup.close()
            return Result(error=failure_of(error))
        finally:
            alarm.cancel()

    def _produce(self, folder: Path, journal: Journal, cleanup: contextlib.ExitStack) -> Result:
        output = folder / "output"
        output.mkdir()
        key = claim_key(self.claim, self._context.worker, self._store.settings.pipeline_config())
        if key is not None:
            found = self._retrying(reuse, self._store, self.claim, key, output)
            self._count("job", hit=found is not None)
            if found is not None:
                earlier, report, shared = found
                journal.add(f"Reusing the result of job {earlier}.")
                artifacts = (*shared, *self._store_artifacts(output))
                return Result(None, report.summary, artifacts, None, earlier, self._counters(report))
        report = self._run_pipeline(folder, output, journal, cleanup)
        key = key if is_repeatable(report) else None
        return Result(
            report.failure, report.summary, self._store_artifacts(output), key, None, self._counters(report)
        )

    def _run_pipeline(
        self, folder: Path, output: Path, journal: Journal, cleanup: contextlib.ExitStack
    ) -> Report:
        job, project, store = self.claim.job, self.claim.project, self._store
        options = Options.parse(job.options)
        runner = cleanup.enter_context(self._runners.lend())
        # This ends any build that the job began and then did not need.
        cleanup.callback(self._cancel.set)
        offers = self._context.worker.backends
        if options.kind == "compile" and any(
            o.makes_engines for o in offers if o.name in options.all_backends
        ):
            self._context.compilers.prepare(project)
        calibration = job.calibration_dataset_id
        self._retrying(store.blobs.link, project, job.model_id, folder / "model")
        task = Task(
            model=folder / "model",
            samples=self._fetch(job.dataset_id, folder / "samples") if job.dataset_id else None,
            dataset=self._retrying(store.datasets.get, project, job.dataset_id) if job.dataset_id else None,
            calibration=self._fetch(calibration, folder / "calibration") if calibration else None,
            calibration_dataset=self._retrying(store.datasets.get, project, calibration)
            if calibration
            else None,
            options=options,
            output=output,
            workspace=folder / "work",
            model_name=job.model_name,
            job_id=job.id,
            labels=job.labels,
            source_sha256=job.model_id,
            baseline=self._retrying(fetch_baseline, store, project, job, folder / "baseline"),
            config=store.settings.pipeline_config(),
        )
        task.workspace.mkdir()
        builder = ClusterBuilder(self._context, self._workflows, self.claim, self._cancel, journal.add)
        check = in_background(self._check, job.model_id, task.model)
        try:
            return runner.run(
                task,
                on_progress=journal.add,
                builder=builder,
                cache=self if options.cache else None,
                cancel=self._cancel,
                on_digest=self._digests.__setitem__,
            )
        finally:
            # Whatever came of a damaged model, the damage is the cause.
            check.result()

    def _check(self, sha256: str, path: Path) -> None:
        try:
            self._retrying(self._store.blobs.check, self.claim.project, sha256, path)
        except DamagedFileError:
            self._cancel.set()
            raise

    def get(self, key: str, into: Path) -> bool:
        """The pipeline's cache. A damaged or unreachable entry costs a build, never the job."""
        try:
            hit = self._store.cache.get(self.claim.project, key, into)
        except SeamlineError as error:
            logger.warning("The cache could not be read: %s", error, extra={"job_id": self.claim.job.id})
            hit = False
        self._count("pipeline", hit=hit)
        return hit

    def put(self, key: str, source: Path) -> None:
        with contextlib.suppress(UnavailableError, DiskFullError):
            self._store.cache.put(
                self.claim.project, key, source, self._digests.get(source), job=self.claim.job
            )

    def _fetch(self, sha256: str, into: Path) -> Path:
        self._retrying(self._store.blobs.fetch, self.claim.project, sha256, into)
        return into

    def _store_artifacts(self, output: Path) -> tuple[Artifact, ...]:
        def put(path: Path) -> Artifact:
            known = self._digests.get(path)
            blob = self._retrying(
                self._store.blobs.put, self.claim.project, path, known, job_id=self.claim.job.id, final=True
            )
            return Artifact(name=path.name, size=blob.size, sha256=blob.sha256)

        # A link could lead to any file that this process may read.
        with translated():
            files = [path for path in output.iterdir() if path.is_file() and not path.is_symlink()]
        with ThreadPoolExecutor(4, thread_name_prefix="artifact") as threads:
            return tuple(threads.map(put, files))

    def _count(self, cache: str, *, hit: bool) -> None:
        self._lookups["cache_hits" if hit else "cache_misses", cache] += 1

    def _counters(self, report: Report) -> tuple[Counter, ...]:
        lookups = (Counter(name, label, count) for (name, label), count in self._lookups.items())
        return (
            *lookups,
            *(Counter("stage_seconds", stage, 1, spent) for stage, spent in report.timings.items()),
        )
