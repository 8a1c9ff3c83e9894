"""The uploaded model in ONNX Runtime: which inputs it accepts, and what it makes of them."""

from __future__ import annotations

import functools
import itertools
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from seamline.errors import (
    ExecutionError,
    InputError,
    InvalidDatasetError,
    InvalidOptionsError,
    MissingRangeError,
    SamplesNeededError,
)
from seamline.graph.analysis import Analysis
from seamline.graph.edges import name_of
from seamline.graph.samples import Sample
from seamline.pipeline.bounds import Bounds
from seamline.pipeline.compare import is_finite, nudged
from seamline.pipeline.generate import Generator
from seamline.pipeline.job import Job
from seamline.pipeline.lanes import cost_of
from seamline.pipeline.observe import Watch
from seamline.pipeline.sessions import Session, Tensors
from seamline.schema.report import Case


@dataclass(frozen=True, eq=False)
class Run:
    case: Case
    feeds: Tensors
    outputs: Tensors
    is_usual: bool = False
    inner: dict[str, Any] = field(default_factory=dict)
    """The inner tensors and shapes that were asked for."""


@dataclass
class _Outcome:
    session: Session | None = None
    impossible: str | None = None
    runs: list[Run] = field(default_factory=list)
    skipped: list[Case] = field(default_factory=list)


class Reference:
    """Runs without ONNX Runtime's optimisations, so that each node does what the model says.

    Nothing runs until a result is asked for, and then all of `watch` is recorded in the same pass.
    """

    def __init__(self, job: Job, analysis: Analysis, bounds: Sequence[Bounds], watch: Watch) -> None:
        self._job = job
        self._analysis = analysis
        self._bounds = bounds
        self._made = {value.name for node in job.source.graph for value in node.outputs}
        self._outputs = [name_of(value) for value in job.source.graph.outputs]
        self.watch = watch.among(self._made)
        self._lanes = job.lanes(analysis, bounds)
        self._lock, self._adding = threading.Lock(), threading.Lock()
        self._found: _Outcome | None = None
        self._error: InputError | None = None
        self._nudged: dict[Run, Tensors | None] = {}
        self._fused: dict[Run, Tensors | None] = {}

    @property
    def has_run(self) -> bool:
        return self._found is not None

    @property
    def likely_feeds(self) -> list[Tensors]:
        """Known before anything runs: the very `feeds` of the runs, if the model accepts them."""
        return [*(sample.arrays for sample in self._job.samples), *(first for _, first, _ in self._corners)]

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
    def impossible(self) -> str | None:
        """Why the model cannot be run at all."""
        return self._outcome.impossible

    @property
    def corners_ran(self) -> bool:
        return not self.skipped and bool(self.runs)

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
                self._nudged[run] = None if feeds is None else _attempt(self._outcome.session, feeds)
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
    def _corners(self) -> list[tuple[str, Tensors, Iterator[Tensors]]]:
        """The name of each, its first inputs, and those to try next."""
        return [(name, next(attempts), attempts) for name, attempts in self._attempts()]

    @functools.cached_property
    def _optimised(self) -> Session:
        return self._job.sessions.open(self._job.source, optimised=True, lanes=self._lanes)

    @property
    def _outcome(self) -> _Outcome:
        with self._lock:
            if self._error is not None:
                raise self._error
            if self._found is None:
                try:
                    self._found = self._run_all()
                except InputError as error:
                    self._error = error
                    raise
            return self._found

    def _run_all(self) -> _Outcome:
        try:
            session = self._job.sessions.open(
                self._job.source, also=self.watch.tensors, shapes_of=self.watch.shapes, lanes=self._lanes
            )
        except ExecutionError as error:
            return _Outcome(impossible=f"ONNX Runtime cannot load the uploaded model: {_plain(error)}")
        outcome = _Outcome(session)
        tasks: list[Callable[[], Run | Case]] = [
            *(functools.partial(self._run_sample, session, sample) for sample in self._job.samples),
            *(
                functools.partial(self._first_accepted, session, name, itertools.chain([first], rest))
                for name, first, rest in self._corners
            ),
        ]
        for found in self._lanes.run(tasks, list(map(cost_of, self.likely_feeds))):
            if isinstance(found, Run):
                outcome.runs.append(found)
                continue
            if self._job.options.override_inputs and "Reshape" in (found.skipped or ""):
                raise InvalidOptionsError(
                    f"override_inputs: the model does not take these shapes. {found.skipped}"
                )
            outcome.skipped.append(found)
            self._job.journal.note(f"The generated input '{found.name}' was skipped. {found.skipped}")
        if not outcome.runs:
            raise self._request_for_inputs(outcome.skipped[0])
        return outcome

    def _run_sample(self, session: Session, sample: Sample) -> Run:
        try:
            return self._run(session, _case(sample.name, "sample", sample.arrays), sample.arrays)
        except ExecutionError as error:
            raise InvalidDatasetError(
                f"The model rejects the sample '{sample.name}': {_plain(error)}"
            ) from None

    def _run(self, session: Session, case: Case, feeds: Tensors) -> Run:
        results = session.run(feeds)
        outputs = {name: results[name] for name in self._outputs}
        return Run(case, feeds, outputs, case.origin == "generated" and case.name == "opt", results)

    def _attempts(self) -> Iterator[tuple[str, Iterator[Tensors]]]:
        job, roots = self._job, self._analysis.symbols.roots
        generator = Generator(self._analysis, job.space, job.samples, job.options.seed)
        done: set[tuple[int, ...]] = set()
        for number, (spans, bounds) in enumerate(zip(job.space.spans, self._bounds, strict=True)):
            values = (span for symbol, span in bounds.spans.items() if roots[symbol].kind == "input_value")
            every = [*spans.values(), *values]
            # With samples and no declared range, the samples are the corners.
            if job.samples and all(span.source != "declared" for span in every):
                continue
            for end in ("opt", "min", "max"):
                if (corner := tuple(getattr(span, end) for span in every)) not in done:
                    done.add(corner)
                    sizes = {name: getattr(span, end) for name, span in spans.items()}
                    yield (
                        f"{end} of profile {number}" if number else end,
                        generator.attempts(bounds, sizes, end),
                    )

    def _first_accepted(self, session: Session, name: str, attempts: Iterator[Tensors]) -> Run | Case:
        runs, rejected = [], []
        for feeds in attempts:
            try:
                runs.append(self._run(session, _case(name, "generated", feeds), feeds))
            except ExecutionError as error:
                rejected.append(_case(name, "generated", feeds, f"The model rejects it: {_plain(error)}"))
                continue
            # NaN equals NaN, so such a run would prove little.
            if all(map(is_finite, runs[-1].outputs.values())):
                return runs[-1]
        return runs[0] if runs else rejected[0]

    def _request_for_inputs(self, rejected: Case) -> InputError:
        bounds = self._bounds[0]
        for value in self._analysis.model.graph.inputs:
            if roots := [
                root for root in bounds.missing(value, with_values=True) if root.kind == "input_value"
            ]:
                example = {"values": {value.name: {"min": [1] * len(roots), "max": [256] * len(roots)}}}
                return MissingRangeError(
                    f"The contents of '{value.name}' set a shape. "
                    f"Send samples, or a range like {json.dumps(example)}."
                )
        return SamplesNeededError(
            f"No generated input suits the model, so nothing can be verified. {rejected.skipped} "
            "Send samples: an .npz file with an array for each input."
        )


def _attempt(session: Session | None, feeds: Tensors) -> Tensors | None:
    try:
        return session.run(feeds) if session else None
    except ExecutionError:
        return None


def _case(
    name: str, origin: Literal["sample", "generated"], feeds: Tensors, skipped: str | None = None
) -> Case:
    shapes = {key: value.shape for key, value in feeds.items() if isinstance(value, np.ndarray)}
    return Case(name=name, origin=origin, shapes=shapes, skipped=skipped)


def _plain(error: ExecutionError) -> str:
    """ONNX Runtime's message without its status code, and without the path of a scratch file."""
    text = " ".join(error.detail.split(" : ", 3)[-1].split())
    return text.split(" failed:", 1)[-1].strip()[:600] if text.startswith("Load model from") else text[:600]
