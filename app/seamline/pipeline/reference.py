"""The uploaded model in ONNX Runtime: which inputs it accepts, and what it makes of them."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from seamline.errors import (
    ExecutionError,
    InvalidDatasetError,
    InvalidOptionsError,
    MissingRangeError,
    SamplesNeededError,
)
from seamline.graph.analysis import Analysis
from seamline.pipeline.bounds import Bounds
from seamline.pipeline.compare import is_finite, nudged
from seamline.pipeline.generate import Generator
from seamline.pipeline.job import Job
from seamline.pipeline.sessions import Session, Tensors
from seamline.schema.report import Case


@dataclass(frozen=True, eq=False)
class Run:
    case: Case
    feeds: Tensors
    outputs: Tensors
    is_usual: bool = False


class Reference:
    """Runs without ONNX Runtime's optimisations, so that each node does what the model says."""

    def __init__(self, job: Job, analysis: Analysis, bounds: Sequence[Bounds]) -> None:
        self._job = job
        self.runs: list[Run] = []
        self.skipped: list[Case] = []
        self.impossible: str | None = None
        self._inner: list[dict[str, Any]] = []
        self._nudged: dict[Run, Tensors | None] = {}
        self._fused: dict[Run, Tensors | None] = {}
        job.journal.enter("verify", "Running the uploaded model", early=True)
        try:
            self._session = job.sessions.open(job.source)
        except ExecutionError as error:
            self.impossible = f"ONNX Runtime cannot load the uploaded model: {_plain(error)}"
            return
        self._run_samples()
        self._run_corners(analysis, bounds)
        if not self.runs:
            self._ask_for_inputs(analysis, bounds[0])
        self._inner = [{} for _ in self.runs]

    @property
    def corners_ran(self) -> bool:
        return not self.skipped and bool(self.runs)

    def tensors(self, names: Sequence[str]) -> list[dict[str, Any]]:
        """For each run, the inputs, the outputs, and those of `names` that the uploaded model has."""
        made = {value.name for node in self._job.source.graph for value in node.outputs}
        known = {*self._inner[0], *self.runs[0].outputs} if self.runs else made
        if new := [name for name in dict.fromkeys(names) if name in made and name not in known]:
            session = self._job.sessions.open(self._job.source, also=new)
            for run, inner in zip(self.runs, self._inner, strict=True):
                inner.update(session.run(run.feeds))
        return [
            {**run.feeds, **inner, **run.outputs} for run, inner in zip(self.runs, self._inner, strict=True)
        ]

    def nudged(self, run: Run) -> Tensors | None:
        """The outputs for inputs that differ by their last bit. None if no input has bits to spare."""
        if run not in self._nudged:
            feeds = nudged(run.feeds)
            self._nudged[run] = None if feeds is None else _attempt(self._session, feeds)
        return self._nudged[run]

    def variants(self, run: Run) -> Iterator[Tensors]:
        """Other results that the uploaded model has as good a right to. Each is computed when drawn."""
        if run not in self._fused:
            self._fused[run] = _attempt(self._optimised, run.feeds)
        if (outputs := self._fused[run]) is not None:
            yield outputs
        if (outputs := self.nudged(run)) is not None:
            yield outputs

    @functools.cached_property
    def _optimised(self) -> Session:
        return self._job.sessions.open(self._job.source, optimised=True)

    def _run_samples(self) -> None:
        for sample in self._job.samples:
            try:
                outputs = self._session.run(sample.arrays)
            except ExecutionError as error:
                raise InvalidDatasetError(
                    f"The model rejects the sample '{sample.name}': {_plain(error)}"
                ) from None
            self.runs.append(Run(_case(sample.name, "sample", sample.arrays), sample.arrays, outputs))

    def _run_corners(self, analysis: Analysis, bounds: Sequence[Bounds]) -> None:
        job = self._job
        generator = Generator(analysis, job.space, job.samples, job.options.seed)
        done: set[tuple[int, ...]] = set()
        for number, (spans, own) in enumerate(zip(job.space.spans, bounds, strict=True)):
            given = [
                span
                for symbol, span in own.spans.items()
                if analysis.symbols.roots[symbol].kind == "input_value"
            ]
            for end in ("opt", "min", "max"):
                corner = tuple(getattr(span, end) for span in (*spans.values(), *given))
                ranged = any(span.source == "declared" for span in (*spans.values(), *given))
                # With samples and no declared range, the samples are the corners.
                if corner in done or (job.samples and not ranged):
                    continue
                done.add(corner)
                attempts = generator.attempts(
                    own, {name: getattr(span, end) for name, span in spans.items()}, end
                )
                self._run_first_accepted(f"{end} of profile {number}" if number else end, attempts)

    def _run_first_accepted(self, name: str, attempts: Iterator[Tensors]) -> None:
        kept, rejected = None, None
        for feeds in attempts:
            try:
                outputs = self._session.run(feeds)
            except ExecutionError as error:
                rejected = rejected or _case(
                    name, "generated", feeds, f"The model rejects it: {_plain(error)}"
                )
                continue
            run = Run(_case(name, "generated", feeds), feeds, outputs, is_usual=name == "opt")
            # NaN equals NaN, so such a run would prove little.
            if all(map(is_finite, outputs.values())):
                kept = run
                break
            kept = kept or run
        if kept is not None:
            self.runs.append(kept)
        elif rejected is not None:
            if self._job.options.override_inputs and "Reshape" in (rejected.skipped or ""):
                raise InvalidOptionsError(
                    f"override_inputs: the model does not take these shapes. {rejected.skipped}"
                )
            self.skipped.append(rejected)
            self._job.journal.note(f"The generated input '{name}' was skipped. {rejected.skipped}")

    def _ask_for_inputs(self, analysis: Analysis, bounds: Bounds) -> None:
        for value in analysis.model.graph.inputs:
            if roots := [
                root for root in bounds.missing(value, with_values=True) if root.kind == "input_value"
            ]:
                example = {"values": {value.name: {"min": [1] * len(roots), "max": [256] * len(roots)}}}
                raise MissingRangeError(
                    f"The contents of '{value.name}' set a shape. Send samples, or a range like {json.dumps(example)}."
                )
        raise SamplesNeededError(
            f"No generated input suits the model, so nothing can be verified. {self.skipped[0].skipped} "
            "Send samples: an .npz file with an array for each input."
        )


def _attempt(session: Session, feeds: Tensors) -> Tensors | None:
    try:
        return session.run(feeds)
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
