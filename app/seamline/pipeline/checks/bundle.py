"""The check that the whole bundle, as the runtime runs it on a GPU, computes what the upload does."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence

from seamline.comparison.comparator import SEVERITY
from seamline.comparison.engines import GpuComparator, describe_miss
from seamline.errors import ExecutionError
from seamline.graph.edges import random_tensors
from seamline.pipeline.candidate import Candidate, Inexact
from seamline.pipeline.checks.accuracy import with_accuracy
from seamline.pipeline.checks.gpu import EngineRunner
from seamline.pipeline.execution.calls import Outputs, Target, Workload
from seamline.pipeline.job import Job
from seamline.pipeline.precision.arithmetic import chained_arithmetic
from seamline.pipeline.precision.stand_ins import stand_ins
from seamline.report.wording import listing
from seamline.schema.accuracy import OutputAccuracy
from seamline.schema.options import QUANTISED
from seamline.schema.report import Comparison, Verification


def note_unexecuted(candidate: Candidate) -> Candidate:
    """What stands for the check where there is no GPU."""
    if not any(partition.needs_engine for partition in candidate.partitions):
        return candidate
    read = " For each engine, its parsed network was run." if candidate.level == "network" else ""
    detail = (
        f"{candidate.verification.detail}{read} The engines were built but not executed: that needs a GPU."
    )
    return dataclasses.replace(
        candidate, verification=candidate.verification.model_copy(update={"detail": detail})
    )


def check_bundle(job: Job, gpu: EngineRunner, candidate: Candidate) -> Candidate:
    if not candidate.engine_comparisons:
        return note_unexecuted(candidate)
    if candidate.has_failed:
        return candidate
    job.log.enter("verify", "Verifying on the GPU")
    unexecuted = _unexecuted(candidate)
    verification = _verify(job, gpu, candidate, unexecuted)
    is_inexact = verification.outcome == "failed" and candidate.is_lowered
    # Quantising fewer layers may help, where all of FP16 or BF16 was held to the tolerance already.
    is_final = not any(partition.precision in QUANTISED for partition in candidate.partitions)
    findings = [Inexact(f"failed on the GPU. {verification.detail}", is_final)] if is_inexact else []
    verified = {
        id: each.model_copy(update={"level": "engine"}) if unexecuted.get(id) == [] else each
        for id, each in candidate.verified.items()
    }
    return dataclasses.replace(candidate, verification=verification, findings=findings, verified=verified)


def _unexecuted(candidate: Candidate) -> dict[str, list[Target]]:
    """For each partition with engines, the targets whose engine was not compared with its graph."""
    found = {}
    for partition in (each for each in candidate.partitions if each.needs_engine):
        executed = {each.target for each in candidate.engine_comparisons.get(partition.id, ())}
        found[partition.id] = [target for target in partition.engines if target not in executed]
    return found


def _verify(
    job: Job, gpu: EngineRunner, candidate: Candidate, unexecuted: Mapping[str, Sequence[Target]]
) -> Verification:
    """What the GPUs show, added to what the CPU showed."""
    on_cpu, runs = candidate.verification, gpu.reference.runs
    programs = gpu.programs.of_bundle(candidate.partitions, gpu.targets)
    (returned,) = gpu.calls.execute([Workload(programs, [run.feeds for run in runs])])
    results: dict[Target, Outputs] = {}
    for target, outputs in returned.items():
        if isinstance(outputs, ExecutionError):
            detail = f"{on_cpu.detail} On {gpu.name(target)}, the bundle does not run: {outputs.detail}"
            return on_cpu.model_copy(update={"outcome": "failed", "detail": detail})
        results[target] = outputs
    arithmetic = chained_arithmetic(candidate.partitions, job.source.graph)
    comparator = GpuComparator(job, arithmetic, stand_ins(job, candidate.partitions).outputs)
    random = random_tensors(candidate.placement.analysed.model.graph)
    whole = [
        each.model_copy(update={"target": target})
        for target, outputs in results.items()
        for each in comparator.compare(
            [run.case.name for run in runs],
            outputs,
            [run.outputs for run in runs],
            lambda number: gpu.reference.variants(runs[number]),
            random=random,
            partitions_agree=True,
        )
    ]
    engines = [each for comparisons in candidate.engine_comparisons.values() for each in comparisons]
    sentences = [on_cpu.detail, _explain(gpu, [*engines, *whole])] if engines else [on_cpu.detail]
    if engines and not whole:
        sentences.append("No output could be compared end to end there.")
    if left_out := _left_out(job, gpu, unexecuted):
        sentences.append(f"These engines were built but not executed: {'; '.join(left_out)}.")
    errors = [on_cpu.max_abs_error, *(each.max_abs_error for each in whole)]
    update = {
        "outcome": max((on_cpu.outcome, *(each.outcome for each in (*engines, *whole))), key=SEVERITY.index),
        "engines_executed": not left_out,
        "detail": " ".join(sentences),
        "max_abs_error": None if None in errors else max(error or 0.0 for error in errors),
        "partitions": _merged(on_cpu.partitions, engines),
        "outputs": _merged(on_cpu.outputs, whole),
    }
    return _with_accuracy(on_cpu.model_copy(update=update), job, gpu, comparator, results)


def _with_accuracy(
    verification: Verification,
    job: Job,
    gpu: EngineRunner,
    comparator: GpuComparator,
    results: Mapping[Target, Outputs],
) -> Verification:
    """Each output's accuracy is that of the target on which it is worst."""
    verdicts = []
    for target, outputs in results.items():
        executed = {
            run: comparator.in_order(result, run.outputs, partitions_agree=True)
            for run, result in zip(gpu.reference.runs, outputs, strict=True)
            if result is not None
        }
        verdict = with_accuracy(verification, job, gpu.reference, comparator, executed)
        if verdict.outcome != verification.outcome:
            verdict = verdict.model_copy(update={"detail": f"On {gpu.name(target)}, {verdict.detail}"})
        verdicts.append(verdict)
    by_output: dict[str, OutputAccuracy] = {}
    for each in (each for verdict in verdicts for each in verdict.accuracy):
        by_output[each.tensor] = max(by_output.get(each.tensor, each), each, key=_inaccuracy)
    worst = max(verdicts, key=lambda each: SEVERITY.index(each.outcome))
    return worst.model_copy(update={"accuracy": tuple(by_output.values())})


def _inaccuracy(found: OutputAccuracy) -> tuple[float, ...]:
    severity = SEVERITY.index(found.outcome or "passed")
    return severity, found.unlike, -(found.snr_db or 0), -(found.top1_agreement or 0)


def _left_out(job: Job, gpu: EngineRunner, unexecuted: Mapping[str, Sequence[Target]]) -> list[str]:
    left_out = [id for id, targets in unexecuted.items() if not set(targets).isdisjoint(gpu.targets)]
    if others := [target for target in job.options.targets if target not in gpu.targets]:
        left_out.append(f"those for {', '.join(others)}")
    return left_out


def _merged(on_cpu: Sequence[Comparison], on_gpus: Sequence[Comparison]) -> tuple[Comparison, ...]:
    """For each tensor the worst of the GPUs' comparisons, unless the CPU's had a worse outcome."""
    found = {(each.partition, each.tensor): each for each in on_cpu}
    for each in sorted(on_gpus, key=lambda one: math.inf if one.max_abs_error is None else one.max_abs_error):
        key = (each.partition, each.tensor)
        found[key] = max(each, found.get(key, each), key=lambda one: SEVERITY.index(one.outcome))
    return tuple(found.values())


def _explain(gpu: EngineRunner, comparisons: Sequence[Comparison]) -> str:
    worst = max(comparisons, key=lambda each: SEVERITY.index(each.outcome))
    where = gpu.name(worst.target)
    if worst.outcome == "passed":
        if len(gpu.targets) > 1:
            where = f"the GPUs for {listing([str(target) for target in gpu.targets])}"
        return f"Executed on {where}, the engines match too."
    if worst.outcome == "failed":
        return f"Executed on {where}, each engine matches alone, but together {describe_miss(worst)}"
    cause = worst.detail or "It differs, but so it does under rounding alone."
    return f"The engines were executed on {where}, where '{worst.tensor}' cannot be judged. {cause}"
