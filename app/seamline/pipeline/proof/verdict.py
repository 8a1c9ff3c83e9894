"""Adding what the GPU showed to what the CPU showed."""

from __future__ import annotations

from collections.abc import Sequence

from seamline.errors import ExecutionError
from seamline.pipeline.checks.graphs import NOT_EXECUTED
from seamline.pipeline.comparison.comparator import SEVERITY
from seamline.pipeline.planning.partitions import Part
from seamline.pipeline.proof.examine import RANDOM, describe_miss, examine_whole
from seamline.pipeline.proof.forge import ProvingForge
from seamline.schema.report import Comparison, Verification


def verify_on_gpu(forge: ProvingForge, parts: Sequence[Part], on_cpu: Verification) -> Verification:
    """Each engine was examined when it was built. This adds the run of the whole bundle."""
    by_part = {part.id: forge.comparisons(part) for part in parts if part.needs_engine}
    if on_cpu.outcome == "failed" or not by_part:
        return on_cpu
    rig = forge.rig
    rig.job.journal.enter("verify", "Verifying on the GPU")
    start = on_cpu.detail.removesuffix(NOT_EXECUTED)
    try:
        whole = examine_whole(rig, parts)
    except ExecutionError as error:
        detail = f"{start} On the GPU, the bundle does not run: {error.detail}"
        return on_cpu.model_copy(update={"outcome": "failed", "detail": detail})

    engines = [each for comparisons in by_part.values() for each in comparisons]
    partitions, outputs = _merged(on_cpu.partitions, engines), _merged(on_cpu.outputs, whole)
    left_out = [name for name, comparisons in by_part.items() if not comparisons]
    if others := [target for target in rig.job.options.targets if target != rig.target]:
        left_out.append(f"those for {', '.join(others)}")
    sentences = [start, _explain([*engines, *whole])] if engines else [start]
    if engines and not whole:
        sentences.append("No output could be compared end to end there.")
    if left_out:
        sentences.append(f"These engines were built but not executed: {'; '.join(left_out)}.")
    errors = [on_cpu.max_abs_error, *(each.max_abs_error for each in whole)]
    update = {
        "outcome": max((on_cpu.outcome, *(each.outcome for each in (*engines, *whole))), key=SEVERITY.index),
        "engines_executed": not left_out,
        "detail": " ".join(sentences),
        "max_abs_error": None if None in errors else max(error or 0.0 for error in errors),
        "partitions": partitions,
        "outputs": outputs,
    }
    return on_cpu.model_copy(update=update)


def _merged(on_cpu: Sequence[Comparison], on_gpu: Sequence[Comparison]) -> tuple[Comparison, ...]:
    """For each tensor the GPU's comparison, unless the CPU's had a worse outcome."""
    found = {(each.partition, each.tensor): each for each in on_cpu}
    for each in on_gpu:
        key = (each.partition, each.tensor)
        found[key] = max(each, found.get(key, each), key=lambda one: SEVERITY.index(one.outcome))
    return tuple(found.values())


def _explain(comparisons: Sequence[Comparison]) -> str:
    worst = max(comparisons, key=lambda each: SEVERITY.index(each.outcome))
    if worst.outcome == "passed":
        return "Executed on the GPU, the engines match too."
    if worst.outcome == "failed":
        return f"Executed on the GPU, each engine matches alone, but together {describe_miss(worst)}"
    cause = RANDOM if worst.detail == RANDOM else "It differs, but so it does under rounding alone."
    return f"The engines were executed on the GPU, where '{worst.tensor}' cannot be judged. {cause}"
