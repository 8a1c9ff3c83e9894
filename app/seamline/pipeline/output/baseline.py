"""Running this job's partitioned.onnx and its baseline's on the same inputs, for `no_regression_against`.

Both are the models as they were compiled, so a job compared with its own result differs in nothing.
"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

from seamline.comparison.baseline import judge_output
from seamline.errors import ExecutionError, InputError
from seamline.graph.edges import name_of
from seamline.graph.load import load
from seamline.pipeline.cpu.sessions import Tensors
from seamline.pipeline.job import Job
from seamline.pipeline.reference.rejection import plain
from seamline.pipeline.reference.runs import Reference
from seamline.schema.artifacts import PARTITIONED
from seamline.schema.report import BaselineOutputs

# Without samples. The smallest are taken, and the one at the opt shapes.
_GENERATED = 2


def compare_with_baseline(job: Job, reference: Reference) -> BaselineOutputs | None:
    """Call it once this job's artifacts are written."""
    baseline = job.task.baseline
    if baseline is None or not job.options.compares_outputs:
        return None
    feeds = [sample.arrays for sample in job.samples] or _generated(reference)
    try:
        if baseline.model is None:
            raise ExecutionError(f"there is no {PARTITIONED} with the baseline's report")
        if reference.impossible:
            raise ExecutionError(reference.impossible)
        job.log.say(f"Comparing the outputs with those of '{baseline.name}'")
        before = _results(job, reference, baseline.model, feeds, "the baseline's model")
        after = _results(job, reference, job.task.output / PARTITIONED, feeds, f"this job's {PARTITIONED}")
        if not (both := [number for number in before if number in after]):
            raise ExecutionError("no input suits both models")
    except ExecutionError as error:
        return BaselineOutputs(samples=len(job.samples), impossible=error.detail.rstrip("."))
    if job.samples and (left := len(feeds) - len(both)):
        job.log.note(f"{left} of {len(feeds)} samples do not suit both models, and were not compared.")
    limits = job.options.gates.regression.accuracy
    accuracy = (
        judge_output(
            name,
            [after[number][name] for number in both],
            [before[number][name] for number in both],
            limits,
            are_samples=bool(job.samples),
        )
        for name in map(name_of, job.source.graph.outputs)
        if name in before[both[0]]
    )
    return BaselineOutputs(samples=len(both) if job.samples else 0, accuracy=tuple(accuracy))


def _generated(reference: Reference) -> list[Tensors]:
    runs = sorted(reference.runs, key=lambda run: sum(map(math.prod, run.case.shapes.values())))
    return [run.feeds for number, run in enumerate(runs) if number < _GENERATED or run.is_opt]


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
