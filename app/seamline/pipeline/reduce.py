"""Building the parts again in FP16 or BF16, as far as the tolerance allows."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from seamline.errors import ExecutionError
from seamline.graph.edges import name_of
from seamline.pipeline.build.engines import Forge
from seamline.pipeline.checks.graphs import verify
from seamline.pipeline.comparison.comparator import Judge
from seamline.pipeline.comparison.difference import is_finite
from seamline.pipeline.cpu.parallelism import cost_of
from seamline.pipeline.cpu.sessions import Session, Tensors
from seamline.pipeline.planning.partitions import Part
from seamline.pipeline.precision import lower
from seamline.pipeline.precision.evidence import NOISE_MARGIN, SAMPLE_MARGIN, Case, Evidence
from seamline.pipeline.precision.magnitudes import magnitudes
from seamline.pipeline.precision.probes import probes
from seamline.pipeline.reference.runs import Reference
from seamline.report.wording import count
from seamline.schema.report import Verification

# Parts that each keep the tolerance may miss it together, so they are then held to a share of it.
_SHARES = (1.0, 0.25, 0.05)


def reduce_precision(
    parts: Sequence[Part], forge: Forge, reference: Reference
) -> tuple[list[Part], Verification]:
    """`parts` have built in FP32, which is what remains of one that cannot be reduced."""
    job = parts[0].study.job
    evidence = Evidence(_cases(parts, reference), magnitudes(parts[0].study.model.graph), bool(job.samples))
    label, exact = job.options.precision.upper(), functools.cache(lambda: verify(job, parts, reference))
    for share in _SHARES:
        job.journal.enter("build", f"Converting to {label}")
        lowered = [_lower(part, evidence, share, forge) if part.group.accelerated else part for part in parts]
        job.journal.enter("verify", "Verifying with half-precision rounding")
        for start in _starts(lowered):
            mixed = [*parts[:start], *lowered[start:]]
            verification = verify(job, mixed, reference)
            # Half precision must not turn a model that passes into one that cannot be judged.
            worse = verification.outcome == "inconclusive" and exact().outcome == "passed"
            if verification.outcome != "failed" and not worse:
                if kept := [part.id for part in lowered[:start] if part.is_reduced]:
                    job.journal.note(
                        f"FP32 is kept in {', '.join(kept)}: later partitions amplify its rounding."
                    )
                return mixed, verification if job.samples else _qualified(verification, mixed)
            if exact().outcome == "failed":
                return list(parts), exact()
    job.journal.note(f"{label} missed the tolerance end to end, so FP32 is kept.")
    return list(parts), exact()


def _qualified(verification: Verification, parts: Sequence[Part]) -> Verification:
    """For a job without samples. Generated inputs cannot show that real ones stay in FP16's range."""
    if not any(part.is_reduced for part in parts):
        return verification
    update: dict[str, object] = {}
    limitation = (
        "Half precision's rounding was judged on generated inputs only. To judge real ones, send samples."
    )
    if unproven := [*dict.fromkeys(name for part in parts if part.lowered for name in part.lowered.unproven)]:
        limitation = (
            f"Only generated inputs show that FP16 has the range for {count(len(unproven), 'tensor')}, "
            f"starting with '{unproven[0]}'. Real inputs may overflow it: send samples."
        )
        if verification.outcome == "passed":
            detail = f"FP16's range is not proven, and there are no samples. {verification.detail}"
            update = {"outcome": "inconclusive", "detail": detail}
    return verification.model_copy(update={**update, "limitations": (*verification.limitations, limitation)})


def _starts(lowered: Sequence[Part]) -> list[int]:
    """Where half precision may begin. Early rounding is amplified most, and going back costs no build."""
    reduced = [position for position, part in enumerate(lowered) if part.is_reduced]
    return sorted({0, *reduced[1:2], *reduced[1:][-1:]})


def _cases(parts: Sequence[Part], reference: Reference) -> list[Case]:
    """With each part's FP32 results among their feeds, also the tensors that rewrites brought in."""
    study, job = parts[0].study, parts[0].study.job
    cases = [Case(run.feeds, SAMPLE_MARGIN if job.samples else NOISE_MARGIN) for run in reference.runs]
    tried: list[Case] = []
    if cases and not job.samples:
        largest = max((case.feeds for case in cases), key=cost_of)
        tried += probes(study.model.graph, reference.usual.feeds, largest, job.options.seed)
    for part in parts if cases else ():
        session = job.sessions.open(part.exact)
        cases = [dataclasses.replace(case, feeds={**case.feeds, **session.run(case.feeds)}) for case in cases]
        tried = list(_carried(tried, session))
    return [*cases, *tried]


def _carried(probes: Sequence[Case], session: Session) -> Iterator[Case]:
    """Those that the part accepts. Where FP32 gives no finite result, there is nothing to compare with."""
    for probe in probes:
        with contextlib.suppress(ExecutionError):
            results = session.run(probe.feeds)
            may_miss = probe.may_miss if all(map(is_finite, results.values())) else 1
            yield Case({**probe.feeds, **results}, probe.margin, may_miss)


def _lower(part: Part, evidence: Evidence, share: float, forge: Forge) -> Part:
    job = part.study.job
    judge = Judge(job)

    def excess(number: int, outputs: Tensors) -> float:
        case = evidence.cases[number]
        found = (
            judge.difference(name, outputs[name], case.feeds[name])
            for name in map(name_of, part.group.outputs)
        )
        return (
            max(
                (each.excess for each in found if not case.may_miss or each.share > case.may_miss),
                default=0.0,
            )
            / share
        )

    def builds(model: ir.Model) -> bool:
        return forge.trial(part.group.executor, model, part.profiles, forge.targets[0]).fault is None

    attempt = functools.partial(lower, part.exact, job.options.precision, evidence, excess, job.sessions.open)
    for check in (None, builds):
        (lowered,), failures = forge.build([dataclasses.replace(part, lowered=attempt(builds=check))])
        if not failures:
            return lowered
    job.journal.note(
        f"{part.id} stays in FP32: it does not build in {job.options.precision.upper()}. "
        f"{failures[0].result.error[:300]}"
    )
    return part
