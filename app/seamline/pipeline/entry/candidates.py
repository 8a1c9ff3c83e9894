"""A job that stays open in its process, to make whichever of its candidates come to this worker."""

from __future__ import annotations

import functools
from collections import Counter

from seamline.collector import collector_paused
from seamline.pipeline.build.local import LocalBuilder
from seamline.pipeline.digests import Digests
from seamline.pipeline.entry.parent import Parent
from seamline.pipeline.job import open_job
from seamline.pipeline.output.chosen import attempt
from seamline.pipeline.planning.analysed import AnalysedGraph
from seamline.pipeline.progress import JobLog
from seamline.pipeline.run import make_result
from seamline.pipeline.shared import SharedWork
from seamline.pipeline.task import Task
from seamline.report.choice import MadeCandidate


class CandidateMaker:
    def __init__(self, task: Task, local: LocalBuilder, parent: Parent) -> None:
        self._local, self._parent = local, parent
        self._reported = Counter[str]()
        with collector_paused():
            log, digests = JobLog(parent.report), Digests(parent.tell_digest)
            self._job, self._model = open_job(task, local.child, log, digests, parent.gpus)
        self.precisions = [each.options.precision for each in self._job.candidates]

    @functools.cached_property
    def _shared(self) -> SharedWork:
        with collector_paused():
            return SharedWork(self._job, AnalysedGraph.of(self._job, self._model), self._parent.cache)

    def make(self, number: int) -> MadeCandidate:
        make = functools.partial(
            make_result, self._shared, self._local, self._parent.builder, self._parent.cache
        )
        result = attempt(self._job, number, make).result
        earlier, self._reported = self._reported, Counter(self._job.log.timings())
        return MadeCandidate(result=result, timings=self._reported - earlier)
