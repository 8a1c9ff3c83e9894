"""Holding what engines compute to what ONNX Runtime computes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from seamline.errors import ExecutionError
from seamline.graph.edges import is_random, name_of, reads
from seamline.pipeline.comparison.comparator import Judge
from seamline.pipeline.comparison.difference import EXACT, TOLERANCES, Difference, is_finite, nudged
from seamline.pipeline.cpu.sessions import Tensors
from seamline.pipeline.planning.partitions import Part, chained_arithmetic
from seamline.pipeline.precision.arithmetic import arithmetic_of
from seamline.pipeline.proof.rig import Rig
from seamline.schema.options import Precision, Tolerance
from seamline.schema.report import Comparison

RANDOM = "It depends on random numbers that an engine draws in its own way, so it ran but was not compared."

# A GPU sums in another order and approximates exp and its kin. TF32 keeps 10 bits, like FP16.
_FP32, _TF32 = Tolerance(atol=1e-5, rtol=1e-3), TOLERANCES["fp16"]
# Half precision was chosen to just fit the tolerance under emulated rounding, which a GPU's is not.
_SLACK = 2


class _EngineJudge(Judge):
    def tolerance(self, name: str, expected: Any) -> Tolerance:
        base = super().tolerance(name, expected)
        if base == EXACT or self._is_users(name):
            return base
        least = _TF32 if self._options.tf32 else _FP32
        return Tolerance(atol=max(_SLACK * base.atol, least.atol), rtol=max(_SLACK * base.rtol, least.rtol))


def compare_engine(
    rig: Rig,
    model: ir.Model,
    cases: Sequence[Tensors],
    results: Sequence[Tensors | None],
    expected: Sequence[Tensors],
    precision: Precision,
) -> list[Comparison]:
    """One engine against `model`, its graph. Whether that matches the upload is for the CPU to verify."""
    plain = functools.cache(lambda: rig.job.sessions.open(model))
    optimised = functools.cache(lambda: rig.job.sessions.open(model, optimised=True))

    def variants(number: int) -> Iterator[Tensors]:
        with contextlib.suppress(ExecutionError):
            if (feeds := nudged(cases[number])) is not None:
                yield plain().run(feeds)
            yield optimised().run(cases[number])

    arithmetic = arithmetic_of(model.graph, rig.job.source.graph, precision, {})
    return _compare(rig, arithmetic, results, expected, variants, _random_tensors(model))


def examine_whole(rig: Rig, parts: Sequence[Part]) -> list[Comparison]:
    """The bundle, as the runtime runs it, against the uploaded model."""
    runs = rig.reference.runs
    results = rig.gpu.execute(rig.of_parts(parts), [run.feeds for run in runs])
    random = _random_tensors(parts[0].study.model)
    expected = [run.outputs for run in runs]
    return _compare(
        rig,
        chained_arithmetic(parts),
        results,
        expected,
        lambda n: rig.reference.variants(runs[n]),
        random,
        parts_agree=True,
    )


def _compare(
    rig: Rig,
    arithmetic: Mapping[str, Precision],
    results: Sequence[Tensors | None],
    expected: Sequence[Tensors],
    variants: Callable[[int], Iterator[Tensors]],
    random: set[str],
    *,
    parts_agree: bool = False,
) -> list[Comparison]:
    judge, runs = _EngineJudge(rig.job, arithmetic), rig.reference.runs
    ran = {number: result for number, result in enumerate(results) if result is not None}
    others = functools.cache(lambda number: list(variants(number)))

    def noises(name: str, numbers: Sequence[int]) -> Iterator[Difference]:
        for number in numbers:
            yield from (
                judge.difference(name, other[name], expected[number][name]) for other in others(number)
            )

    comparisons = []
    for name in next(iter(ran.values()), ()):
        found = {
            n: judge.finding(name, runs[n].case.name, result[name], expected[n][name])
            for n, result in ran.items()
        }
        missed = [number for number, finding in found.items() if finding.found.excess > 1]
        sane = all(is_finite(ran[number][name]) or not is_finite(expected[number][name]) for number in missed)
        if missed and name in random and sane:
            # Noise that the inputs silence leaves nothing missed, and is compared like anything else.
            unknown = {
                "outcome": "inconclusive",
                "detail": RANDOM,
                "max_abs_error": None,
                "max_rel_error": None,
            }
            comparisons.append(judge.conclude(found.values(), ()).model_copy(update=unknown))
        else:
            comparisons.append(judge.conclude(found.values(), noises(name, missed), parts_agree=parts_agree))
    return comparisons


def _random_tensors(model: ir.Model) -> set[str]:
    random: set[ir.Value] = set()
    for node in model.graph:
        if is_random(node) or not random.isdisjoint(reads(node)):
            random.update(node.outputs)
    return set(map(name_of, random))


def describe_miss(comparison: Comparison) -> str:
    error = comparison.detail or f"It is off by up to {comparison.max_abs_error:.3g}."
    return f"'{comparison.tensor}' is wrong on the input '{comparison.case}'. {error}"
