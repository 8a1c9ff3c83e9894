"""Building the parts again in FP16 or BF16, as far as the tolerance allows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import onnx_ir as ir

from seamline.graph.edges import name_of
from seamline.pipeline.forge import Forge
from seamline.pipeline.judge import Judge
from seamline.pipeline.parts import Part
from seamline.pipeline.precision import lower
from seamline.pipeline.reference import Reference
from seamline.pipeline.sessions import Tensors
from seamline.pipeline.verify import verify
from seamline.schema.report import Verification

# Parts that each keep the tolerance may miss it together, so they are then held to a share of it.
_SHARES = (1.0, 0.25, 0.05)


def reduce_precision(
    parts: Sequence[Part], forge: Forge, reference: Reference
) -> tuple[list[Part], Verification]:
    """`parts` have built in FP32, which is what remains of one that cannot be reduced."""
    job = parts[0].study.job
    truths = _boundary_tensors(parts, reference)
    label, exact = job.options.precision.upper(), functools.cache(lambda: verify(job, parts, reference))
    for share in _SHARES:
        job.journal.enter("build", f"Converting to {label}")
        lowered = [_lower(part, truths, share, forge) if part.group.accelerated else part for part in parts]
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
                return mixed, verification
            if exact().outcome == "failed":
                return list(parts), exact()
    job.journal.note(f"{label} missed the tolerance end to end, so FP32 is kept.")
    return list(parts), exact()


def _starts(lowered: Sequence[Part]) -> list[int]:
    """Where half precision may begin. Early rounding is amplified most, and going back costs no build."""
    reduced = [position for position, part in enumerate(lowered) if part.is_reduced]
    return sorted({0, *reduced[1:2], *reduced[1:][-1:]})


def _boundary_tensors(parts: Sequence[Part], reference: Reference) -> list[Tensors]:
    """From the FP32 parts themselves, which also have the tensors that rewrites brought in."""
    sessions = parts[0].study.job.sessions
    truths = [dict(run.feeds) for run in reference.runs]
    for part in parts if truths else ():
        session = sessions.open(part.exact)
        for tensors in truths:
            tensors.update(session.run(tensors))
    return list(truths)


def _lower(part: Part, truths: Sequence[Tensors], share: float, forge: Forge) -> Part:
    job = part.study.job
    judge = Judge(job)
    cases = [{name_of(value): tensors[name_of(value)] for value in part.group.inputs} for tensors in truths]

    def excess(case: int, outputs: Tensors) -> float:
        found = (
            judge.difference(name, outputs[name], truths[case][name])
            for name in map(name_of, part.group.outputs)
        )
        return max((each.excess for each in found), default=0.0) / share

    def builds(model: ir.Model) -> bool:
        return forge.trial(part.group.executor, model, part.profiles, forge.targets[0]).fault is None

    attempt = functools.partial(lower, part.exact, job.options.precision, cases, excess, job.sessions.open)
    for check in (None, builds):
        (lowered,), failures = forge.build([dataclasses.replace(part, lowered=attempt(builds=check))])
        if not failures:
            return lowered
    job.journal.note(
        f"{part.id} stays in FP32: it does not build in {job.options.precision.upper()}. "
        f"{failures[0].result.error[:300]}"
    )
    return part
