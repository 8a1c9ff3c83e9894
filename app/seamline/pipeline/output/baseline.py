"""Running this job's partitioned.onnx and its baseline's on the same inputs, for `no_regression_against`.

Both are the models as they were compiled, so a job compared with its own result differs in nothing.
"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seamline.comparison.baseline import judge_output
from seamline.errors import ExecutionError, InputError
from seamline.graph.edges import name_of
from seamline.graph.load import load
from seamline.pipeline.cpu.sessions import Tensors
from seamline.pipeline.job import Job
from seamline.pipeline.reference.rejection import plain
from seamline.pipeline.reference.runs import Reference
from seamline.schema.accuracy import OutputAccuracy
from seamline.schema.artifacts import PARTITIONED
from seamline.schema.report import BaselineOutputs

# Without samples. The smallest are taken, and the one at the opt shapes.
_GENERATED = 2
_FACTORS = (0.5, -1)


def compare_with_baseline(job: Job, reference: Reference) -> BaselineOutputs | None:
    """Call it once this job's artifacts are written."""
    baseline = job.task.baseline
    if baseline is None or not job.options.compares_outputs:
        return None
    samples = [sample.arrays for sample in job.samples]
    if baseline.model is None:
        why = f"there is no {PARTITIONED} with the baseline's report"
        return BaselineOutputs(samples=len(samples), impossible=why, has_model=False)
    feeds = samples or _generated(reference)
    if len(samples) < 2 and feeds:
        # One input cannot show that an output is the same for every input. Fixed shapes get only one.
        feeds = [*feeds, *(_varied(feeds[0], factor) for factor in _FACTORS)]
    try:
        if reference.impossible:
            raise ExecutionError(reference.impossible)
        job.log.say(f"Comparing the outputs with those of '{baseline.name}'")
        before = _results(job, reference, baseline.model, feeds, "the baseline's model")
        after = _results(job, reference, job.task.output / PARTITIONED, feeds, f"this job's {PARTITIONED}")
        both = [number for number in before if number in after]
        sampled = [number for number in both if number < len(samples)]
        if not (sampled if samples else both):
            raise ExecutionError("no input suits both models")
    except ExecutionError as error:
        return BaselineOutputs(samples=len(job.samples), impossible=error.detail.rstrip("."))
    if left := len(samples) - len(sampled):
        job.log.note(f"{left} of {len(samples)} samples do not suit both models, and were not compared.")
    limits = job.options.gates.regression.accuracy

    def judge(name: str, numbers: list[int]) -> OutputAccuracy:
        new, old = ([results[number][name] for number in numbers] for results in (after, before))
        return judge_output(name, new, old, limits, are_samples=numbers == sampled)

    def verdict(name: str) -> OutputAccuracy:
        found = judge(name, sampled or both)
        if limits is None and found.outcome != "failed" and sampled and sampled != both:
            on_all = judge(name, both)
            if on_all.outcome == "failed":
                return found.model_copy(update={"outcome": "failed", "detail": on_all.detail})
        return found

    names = [name for name in map(name_of, job.source.graph.outputs) if name in before[both[0]]]
    return BaselineOutputs(samples=len(sampled), accuracy=tuple(map(verdict, names)))


def _generated(reference: Reference) -> list[Tensors]:
    runs = sorted(reference.runs, key=lambda run: sum(map(math.prod, run.case.shapes.values())))
    return [run.feeds for number, run in enumerate(runs) if number < _GENERATED or run.is_opt]


def _varied(feeds: Tensors, factor: float) -> Tensors:
    """Other values in the same shapes. Integers may be indices, so they only change places."""

    def vary(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        if value.dtype.kind == "f":
            return np.asarray(value * factor, value.dtype)
        return np.roll(value, 1, -1) if value.ndim > 1 else value

    return {name: vary(value) for name, value in feeds.items()}


def _results(
    job: Job, reference: Reference, path: Path, feeds: Sequence[Tensors], subject: str
) -> dict[int, Tensors]:
    """By the number of each input that the model takes: a baseline's ranges may be narrower."""
    workspace = Path(tempfile.mkdtemp(dir=job.task.workspace))
    try:
        model = load(path, workspace, job.task.config, neighbours=True)
        session = job.sessions.open(model, parallelism=reference.parallelism)
    except (InputError, ExecutionError) as error:
        raise ExecutionError(f"{subject} does not load: {error.detail[:300]}") from None
    needed = {name_of(value) for value in model.graph.inputs}
    results: dict[int, Tensors] = {}
    refusal = "its inputs have other names"
    for number, given in enumerate(feeds):
        try:
            if needed <= given.keys():
                results[number] = session.run({name: given[name] for name in needed})
        except ExecutionError as error:
            refusal = plain(error)
    if not results:
        raise ExecutionError(f"{subject} takes none of the inputs: {refusal}")
    return results
