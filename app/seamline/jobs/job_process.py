"""A job's files and child process on one worker. Its candidates share them, and the work done in them."""

from __future__ import annotations

import collections
import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from seamline.errors import DamagedFileError, DiskFullError, SeamlineError, UnavailableError
from seamline.isolation import in_background
from seamline.jobs.baseline import fetch_baseline
from seamline.jobs.context import WorkerContext
from seamline.jobs.fleet import Fleet
from seamline.jobs.journal import Journal
from seamline.pipeline.entry.process import Services
from seamline.pipeline.task import Task
from seamline.schema.options import Options
from seamline.store.dispatch import Claim
from seamline.store.metrics import Counter, Name

logger = logging.getLogger(__name__)


class JobProcess:
    def __init__(self, context: WorkerContext, claim: Claim, cancel: threading.Event) -> None:
        self._context, self._store, self.claim = context, context.store, claim
        self._cancel, self._retrying = cancel, context.retrying(cancel)
        self._lookups: collections.Counter[Name] = collections.Counter()
        self.digests: dict[Path, str] = {}
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(context.workspace.folder())
            self.runner = stack.enter_context(context.runners.lend())
            options = Options.parse(claim.job.options)
            used = [offer for offer in context.worker.backends if offer.name in options.all_backends]
            if options.kind == "compile" and any(offer.makes_engines for offer in used):
                context.compilers.prepare(claim.project)
            self.task = self._fetch_task(options, folder)
            self._model_check = in_background(self._check_model)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    @contextlib.contextmanager
    def serving(self, claim: Claim, journal: Journal, cancel: threading.Event) -> Iterator[Services]:
        """Around a call of the runner."""
        # This ends any build that the job began and then did not need.
        self._stack.callback(cancel.set)
        try:
            fleet = Fleet(self._context, claim, cancel, journal.add)
            yield Services(
                on_progress=journal.add,
                builder=fleet,
                gpus=fleet,
                cache=self if self.task.options.cache else None,
                cancel=cancel,
                on_digest=self.digests.__setitem__,
            )
        finally:
            # Whatever came of a damaged model, the damage is the cause.
            self._model_check.result()

    def take_lookups(self) -> list[Counter]:
        lookups, self._lookups = self._lookups, collections.Counter()
        return [Counter(name, "pipeline", count) for name, count in lookups.items()]

    def get(self, key: str, into: Path) -> bool:
        """The pipeline's cache. A damaged or unreachable entry costs a build, never the job."""
        try:
            hit = self._store.cache.get(self.claim.project, key, into)
        except SeamlineError as error:
            logger.warning("The cache could not be read: %s", error, extra={"job_id": self.claim.job.id})
            hit = False
        self._lookups["cache_hits" if hit else "cache_misses"] += 1
        return hit

    def put(self, key: str, source: Path) -> None:
        with contextlib.suppress(UnavailableError, DiskFullError):
            self._store.cache.put(
                self.claim.project, key, source, self.digests.get(source), job=self.claim.job
            )

    def _fetch_task(self, options: Options, folder: Path) -> Task:
        job, project, store = self.claim.job, self.claim.project, self._store
        datasets: dict[str, Any] = {}
        for path, description, id in (
            ("samples", "dataset", job.dataset_id),
            ("calibration", "calibration_dataset", job.calibration_dataset_id),
        ):
            if id is not None:
                self._retrying(store.blobs.fetch, project, id, folder / path)
                datasets |= {
                    path: folder / path,
                    description: self._retrying(store.datasets.get, project, id),
                }
        self._retrying(store.blobs.link, project, job.model_id, folder / "model")
        for name in ("output", "work"):
            (folder / name).mkdir()
        return Task(
            model=folder / "model",
            options=options,
            output=folder / "output",
            workspace=folder / "work",
            model_name=job.model_name,
            job_id=job.id,
            labels=job.labels,
            source_sha256=job.model_id,
            baseline=self._retrying(fetch_baseline, store, project, job, folder / "baseline"),
            gpus=self.claim.devices,
            config=store.settings.pipeline_config(),
            **datasets,
        )

    def _check_model(self) -> None:
        try:
            self._retrying(
                self._store.blobs.check, self.claim.project, self.claim.job.model_id, self.task.model
            )
        except DamagedFileError:
            self._cancel.set()
            raise


class KeptProcesses:
    """Those between two candidates. Each is closed when its job ends, or its slot goes to another job."""

    def __init__(self) -> None:
        self._kept: list[JobProcess] = []
        self._lock = threading.Lock()

    def keep(self, process: JobProcess) -> None:
        with self._lock:
            self._kept.append(process)

    def take(self, claim: Claim) -> JobProcess | None:
        with self._lock:
            fitting = [
                p for p in self._kept if (p.claim.job.id, p.claim.devices) == (claim.job.id, claim.devices)
            ]
            if not self._kept:
                return None
            self._kept.remove(process := (fitting or self._kept)[0])
        if fitting:
            return process
        process.close()
        return None

    def close_ended(self, is_open: Callable[[str], bool]) -> None:
        with self._lock:
            for process in [each for each in self._kept if not is_open(each.claim.job.id)]:
                self._kept.remove(process)
                process.close()
