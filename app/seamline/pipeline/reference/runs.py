"""The uploaded model in ONNX Runtime: which inputs it accepts, and what it makes of them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from seamline.errors import ExecutionError, InputError, MemoryLimitError
from seamline.graph.analysis import Analysis
from seamline.graph.edges import name_of
from seamline.pipeline.comparison.difference import nudged
from seamline.pipeline.cpu.sessions import Session, Tensors
from seamline.pipeline.job import Job
from seamline.pipeline.ranges.bounds import Bounds
from seamline.pipeline.reference.cases import Cases, Outcome, Run, plain
from seamline.pipeline.reference.coverage import Gap
from seamline.pipeline.reference.observe import Watch
from seamline.schema.report import Case


class Reference:
    """Runs without ONNX Runtime's optimisations, so that each node does what the model says.

    Nothing runs until a result is asked for, and then all of `watch` is recorded in the same pass.
    """

    def __init__(self, job: Job, analysis: Analysis, bounds: Sequence[Bounds], watch: Watch) -> None:
        self._job = job
        self._cases = Cases(job, analysis, bounds)
        self._made = {value.name for node in job.source.graph for value in node.outputs}
        self._outputs = [name_of(value) for value in job.source.graph.outputs]
        self.watch = watch.among(self._made)
        self._lanes = job.lanes(analysis, bounds)
        self._lock, self._adding = threading.Lock(), threading.Lock()
        self._session: Session | None = None
        self._found: Outcome | None = None
        self._error: InputError | MemoryLimitError | None = None
        self._nudged: dict[Run, Tensors | None] = {}
        self._fused: dict[Run, Tensors | None] = {}

    @property
    def has_run(self) -> bool:
        return self._found is not None

    @property
    def likely_feeds(self) -> list[Tensors]:
        """Known before anything runs: the very `feeds` of the runs, if the model accepts them."""
        return self._cases.likely_feeds

    @property
    def runs(self) -> Sequence[Run]:
        return self._outcome.runs

    @property
    def usual(self) -> Run:
        return next((run for run in self.runs if run.is_usual), self.runs[0])

    @property
    def skipped(self) -> Sequence[Case]:
        return self._outcome.skipped

    @property
    def gaps(self) -> Sequence[Gap]:
        return self._outcome.gaps

    @property
    def impossible(self) -> str | None:
        """Why the model cannot be run at all."""
        return self._outcome.impossible

    @property
    def corners_ran(self) -> bool:
        return self._outcome.ends_ran

    def tensors(self, names: Sequence[str]) -> list[dict[str, Any]]:
        """For each run, the inputs, the outputs, and those of `names` that the uploaded model has."""
        with self._adding:
            known = {*self.runs[0].inner, *self._outputs} if self.runs else self._made
            if new := [name for name in dict.fromkeys(names) if name in self._made and name not in known]:
                session = self._job.sessions.open(self._job.source, also=new, lanes=self._lanes)
                for run in self.runs:
                    run.inner.update(session.run(run.feeds))
            return [{**run.feeds, **run.inner, **run.outputs} for run in self.runs]

    def nudged(self, run: Run) -> Tensors | None:
        """The outputs for inputs that differ by their last bit. None if no input has bits to spare."""
        with self._adding:
            if run not in self._nudged:
                feeds = nudged(run.feeds)
                self._nudged[run] = None if feeds is None else _attempt(self._session, feeds)
            return self._nudged[run]

    def fused(self, run: Run) -> Tensors | None:
        """The outputs with ONNX Runtime's optimisations on."""
        with self._adding:
            if run not in self._fused:
                self._fused[run] = _attempt(self._optimised, run.feeds)
            return self._fused[run]

    def variants(self, run: Run) -> Iterator[Tensors]:
        """Other results that the uploaded model has as good a right to. Each is computed when drawn."""
        for variant in (self.fused, self.nudged):
            if (outputs := variant(run)) is not None:
                yield outputs

    @functools.cached_property
    def _optimised(self) -> Session:
        return self._job.sessions.open(self._job.source, optimised=True, lanes=self._lanes)

    @property
    def _outcome(self) -> Outcome:
        with self._lock:
            if self._error is not None:
                raise self._error
            if self._found is None:
                try:
                    self._found = self._run_all()
                except (InputError, MemoryLimitError) as error:
                    self._error = error
                    raise
            return self._found

    def _run_all(self) -> Outcome:
        try:
            self._session = self._job.sessions.open(
                self._job.source, also=self.watch.tensors, shapes_of=self.watch.shapes, lanes=self._lanes
            )
        except ExecutionError as error:
            return Outcome(impossible=f"ONNX Runtime cannot load the uploaded model: {plain(error)}")
        return self._cases.run(self._session, self._lanes)


def _attempt(session: Session | None, feeds: Tensors) -> Tensors | None:
    try:
        return session.run(feeds) if session else None
    except ExecutionError:
        return None
