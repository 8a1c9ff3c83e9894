"""Holding what engines compute to what ONNX Runtime computes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from seamline.comparison.comparator import Comparator, TensorDifference
from seamline.comparison.difference import EXACT, TOLERANCES, Difference, is_finite
from seamline.schema.options import Tolerance
from seamline.schema.report import Comparison

Tensors = Mapping[str, Any]

_RANDOM = {
    "outcome": "inconclusive",
    "detail": "It depends on random numbers, which an engine draws in its own way, so it was not compared.",
    "max_abs_error": None,
    "max_rel_error": None,
}
# A GPU sums in another order and approximates exp and its kin. TF32 keeps 10 bits, like FP16.
_FP32, _TF32 = Tolerance(atol=1e-5, rtol=1e-3), TOLERANCES["fp16"]
# Half precision was chosen to just fit the tolerance under emulated rounding, which a GPU's is not.
_SLACK = 2


class GpuComparator(Comparator):
    def tolerance(self, name: str, expected: Any) -> Tolerance:
        base = super().tolerance(name, expected)
        if base == EXACT or self._is_users(name):
            return base
        least = _TF32 if self._options.tf32 else _FP32
        return Tolerance(atol=max(_SLACK * base.atol, least.atol), rtol=max(_SLACK * base.rtol, least.rtol))

    def compare(
        self,
        cases: Sequence[str],
        results: Sequence[Tensors | None],
        expected: Sequence[Tensors],
        variants: Callable[[int], Iterable[Tensors]],
        *,
        random: Collection[str],
        partitions_agree: bool = False,
    ) -> list[Comparison]:
        """`variants` gives, for a case's number, other results that the graph has as good a right to.

        `random` names the tensors that depend on random numbers.
        """
        ordered = functools.partial(self.in_order, partitions_agree=partitions_agree)
        ran = {n: ordered(result, expected[n]) for n, result in enumerate(results) if result is not None}
        others = functools.cache(lambda n: [ordered(other, expected[n]) for other in variants(n)])
        comparisons = []
        for name in next(iter(ran.values()), ()):
            found = {n: self.measure(name, cases[n], ran[n][name], expected[n][name]) for n in ran}
            missed = [number for number, each in found.items() if each.found.excess > 1]
            sane = all(is_finite(ran[n][name]) or not is_finite(expected[n][name]) for n in missed)
            # Random numbers that the inputs silence leave nothing missed, and so are compared.
            if missed and name in random and sane:
                comparisons.append(self.conclude(found.values(), ()).model_copy(update=_RANDOM))
            else:
                noises = (
                    self.difference(name, o[name], expected[n][name]) for n in missed for o in others(n)
                )
                comparisons.append(self.conclude(found.values(), noises, partitions_agree=partitions_agree))
        return comparisons


class EngineComparator(GpuComparator):
    """An engine beside its own graph. If that is quantised, the rounding of activations may differ."""

    one_case = 2

    def conclude(
        self, differences: Iterable[TensorDifference], noises: Iterable[Difference], **terms: Any
    ) -> Comparison:
        found = super().conclude(differences, noises, **terms)
        # Whether that much noise is too much is for the outputs' accuracy to say.
        is_noise = found.by_accuracy and found.outcome == "inconclusive"
        return found.model_copy(update={"outcome": "passed"}) if is_noise else found


def describe_miss(comparison: Comparison) -> str:
    error = comparison.detail or f"It is off by up to {comparison.max_abs_error:.3g}."
    return f"'{comparison.tensor}' is wrong on the input '{comparison.case}'. {error}"
