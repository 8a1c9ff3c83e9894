"""Building pieces of a failed partition, within the job's repair budget."""

from __future__ import annotations

import difflib
import re
import time
from collections.abc import Sequence

import onnx_ir as ir

from seamline.graph.extract import extract
from seamline.pipeline.build.engines import EngineBuilder
from seamline.pipeline.candidate import EngineFault
from seamline.pipeline.job import Job
from seamline.pipeline.planning.analysed import AnalysedGraph
from seamline.pipeline.planning.partitions import piece, trial_profiles
from seamline.schema.build import BuildResult
from seamline.schema.options import RepairBudget

_ALIKE = 0.6
_SOURCE_PLACE = re.compile(r"\b\w+\.(?:c|cc|cpp|cu|h|hpp):\d+")


class BudgetSpentError(Exception):
    pass


class Budget:
    """Counts from the first failure."""

    def __init__(self, limits: RepairBudget, builder: EngineBuilder) -> None:
        self._builder = builder
        self._last_build = builder.builds + limits.builds
        self._deadline = time.monotonic() + limits.seconds

    def check(self) -> None:
        if self._builder.builds >= self._last_build or time.monotonic() >= self._deadline:
            raise BudgetSpentError


class Trials:
    def __init__(self, job: Job, fault: EngineFault, budget: Budget) -> None:
        self.job, self.fault = job, fault
        self._budget = budget
        self.shown: dict[tuple[ir.Node, ...], BuildResult] = {}
        """For each piece that had the same kind of fault."""

    def check(
        self, analysed: AnalysedGraph, nodes: Sequence[ir.Node], *, lowered: bool = True
    ) -> BuildResult | None:
        """Repeat the failed check on these nodes. None where a missing bound keeps them from being tried."""
        region = piece(analysed, nodes)
        # A network is compared without being built.
        profiles = () if self.fault.result.fault == "misread" else trial_profiles(analysed, region)
        if profiles is None or not region.outputs:
            return None
        self._budget.check()
        exact, lowering = extract(region, analysed.analysis, "partition"), self.fault.partition.lowered
        return self.fault.retry(exact, lowering.repeat(exact) if lowering and lowered else exact, profiles)

    def passes(self, analysed: AnalysedGraph, nodes: Sequence[ir.Node], *, lowered: bool = True) -> bool:
        result = self.check(analysed, nodes, lowered=lowered)
        return result is not None and result.fault is None

    def reproduces(self, nodes: Sequence[ir.Node]) -> bool:
        """Cutting can cause faults of its own, so only the same fault counts."""
        result, original = self.check(self.fault.partition.analysed, nodes), self.fault.result
        if result is None or result.fault != original.fault:
            return False
        self.shown[tuple(nodes)] = result
        return result.fault != "error" or is_same_error(result.error, original.error)


def is_same_error(first: str, second: str) -> bool:
    """Two assertions of one compiler share most of their words, so the places that they name decide."""
    places = [set(_SOURCE_PLACE.findall(error)) for error in (first, second)]
    if places[0] - places[1] and places[1] - places[0]:
        return False
    return difflib.SequenceMatcher(None, _gist(first), _gist(second)).ratio() >= _ALIKE


def _gist(error: str) -> list[str]:
    """The words of an error, without the names and numbers that differ between pieces."""
    return [word for word in error.split() if re.fullmatch(r"[A-Za-z_():,.]+", word)][:60]
