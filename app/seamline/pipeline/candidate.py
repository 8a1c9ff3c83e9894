"""One way to compile a model, and what the checks found wrong with it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx_ir as ir

from seamline.pipeline.planning.partitions import PlannedPartition, Profiles
from seamline.pipeline.planning.placement import Placement
from seamline.schema.build import BuildResult
from seamline.schema.device import Measurement
from seamline.schema.manifest import PartitionVerification
from seamline.schema.options import LEVELS, Level
from seamline.schema.report import Comparison, Quantisation, Repair, Verification


@dataclass(frozen=True)
class EngineFault:
    """A partition does not build, its backend misreads it, or its engine gives wrong results."""

    partition: PlannedPartition
    result: BuildResult
    retry: Callable[[ir.Model, ir.Model, Profiles], BuildResult]
    """Repeats the check on some of its nodes, given at the upload's precision and as they are to be built."""
    suspects: Sequence[ir.Node] = ()

    @property
    def nodes(self) -> Sequence[ir.Node]:
        """Those that are known to show the fault together."""
        return self.suspects or self.partition.core


@dataclass(frozen=True)
class Slower:
    """ONNX Runtime runs a partition faster than its engine does."""

    partition: PlannedPartition
    detail: str


@dataclass(frozen=True)
class Inexact:
    """The lowered partitions miss the tolerance together."""

    detail: str
    is_final: bool = False
    """Lowering less would not help."""


Finding: TypeAlias = EngineFault | Slower | Inexact


@dataclass(frozen=True)
class Candidate:
    placement: Placement
    partitions: Sequence[PlannedPartition]
    findings: Sequence[Finding] = ()
    verification: Verification = field(
        default=Verification(outcome="impossible", detail="A plan neither builds nor runs the model.")
    )
    verified: Mapping[str, PartitionVerification] = field(default_factory=dict)
    """By partition. Empty where nothing was checked."""
    engine_comparisons: Mapping[str, Sequence[Comparison]] = field(default_factory=dict)
    """By partition: what executing its engines showed, on all targets."""
    engine_measurements: Mapping[str, Sequence[Measurement]] = field(default_factory=dict)
    """By partition, one for each target that was timed."""
    measurements: Sequence[Measurement] = ()
    """End to end."""
    repairs: Sequence[Repair] = ()
    reproducers: Mapping[str, ir.Model] = field(default_factory=dict)
    """By file name."""
    notes: Sequence[str] = ()
    quantisation: Quantisation | None = None

    @property
    def has_failed(self) -> bool:
        return self.verification.outcome == "failed"

    @property
    def level(self) -> Level | None:
        """That of the weakest engine. Without engines, the graphs are all that there is to check."""
        if not self.verified:
            return None
        levels = [self.verified[each.id].level for each in self.partitions if each.needs_engine]
        return min(levels, key=LEVELS.index, default="graph")

    @property
    def is_lowered(self) -> bool:
        return any(partition.is_lowered for partition in self.partitions)


Step: TypeAlias = Callable[[Candidate], Candidate]
"""A precision strategy or a check: it returns the candidate with what it has made or found."""
