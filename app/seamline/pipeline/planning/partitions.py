"""The profile stage: each group of a plan as a standalone model, with the ranges of its inputs."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from seamline.errors import MissingRangeError
from seamline.graph.edges import name_of
from seamline.graph.extract import Region, extract
from seamline.partition.plan import Group
from seamline.pipeline.planning.analysed import Study
from seamline.pipeline.planning.placement import Layout
from seamline.pipeline.precision import Lowered
from seamline.pipeline.precision.arithmetic import arithmetic_of
from seamline.schema.options import Precision
from seamline.schema.tensor import PartitionInput, Profile

Profiles = tuple[dict[str, Profile], ...]


@dataclass(frozen=True, eq=False)
class Part:
    id: str
    group: Group
    study: Study
    inputs: tuple[PartitionInput, ...]
    extracted: Callable[[], ir.Model]
    """Made on first use, since a plan needs no model."""
    lowered: Lowered | None = None
    engines: Mapping[str | None, Path] = field(default_factory=dict)
    """By target; None stands for the backend's default."""
    reused: bool = False
    warnings: tuple[str, ...] = ()
    """Of the builds of its engines."""

    @property
    def exact(self) -> ir.Model:
        """At the precision of the upload."""
        return self.extracted()

    @property
    def given(self) -> ir.Model:
        """What the backend compiles."""
        return self.lowered.model if self.lowered else self.exact

    @property
    def runnable(self) -> ir.Model:
        """What the bundle holds for ONNX Runtime."""
        return self.lowered.runnable if self.lowered else self.exact

    @functools.cached_property
    def bundled(self) -> ir.Model:
        """`runnable`, as the bundle stores it.

        ONNX Runtime fuses a constant DequantizeLinear into its only MatMul, which then rounds its other input
        to 8 bits. A cut must not bring that about, so the scale of a shared weight becomes overridable.
        """
        scales = {
            name_of(scale)
            for node in self.group.nodes
            if node.op_type == "DequantizeLinear" and (weight := node.inputs[0]) and (scale := node.inputs[1])
            if weight.is_initializer() and len(weight.uses()) + len(node.outputs[0].uses()) > 2
        }.intersection(self.runnable.graph.initializers)
        if not scales:
            return self.runnable
        model = self.runnable.clone()
        model.graph.inputs.extend(model.graph.initializers[name] for name in sorted(scales))
        return model

    def arithmetic(self, before: Mapping[str, Precision]) -> dict[str, Precision]:
        job = self.study.job
        lowered_to = job.options.precision if self.is_reduced else "fp32"
        return arithmetic_of(self.group.nodes, job.source.graph, lowered_to, before)

    @property
    def is_reduced(self) -> bool:
        return self.lowered is not None and self.lowered.model is not self.exact

    @property
    def needs_engine(self) -> bool:
        return self.group.accelerated and self.study.job.backends[self.group.executor].makes_engines

    @property
    def profiles(self) -> Profiles:
        count = len(self.study.bounds)
        return tuple({i.name: i.all_profiles[k] for i in self.inputs if i.all_profiles} for k in range(count))


def chained_arithmetic(parts: Sequence[Part]) -> dict[str, Precision]:
    found: dict[str, Precision] = {}
    for part in parts:
        found = part.arithmetic(found)
    return found


def make_parts(layout: Layout) -> list[Part]:
    """Raises `MissingRangeError` where an engine needs a bound that nothing gives; a plan only notes that."""
    study, parts = layout.study, _parts(layout)
    for part in parts:
        if part.needs_engine and (request := _request_for_bound(study, part.group)):
            if study.job.compiles:
                raise MissingRangeError(request)
            study.job.journal.note(request)
    return parts


def settled_parts(layout: Layout) -> list[Part]:
    """Those whose shapes follow from the declared ranges alone, so that no run should change them."""
    study = layout.study
    if study.job.options.require_full and layout.plan.refusals:
        return []
    return [
        part
        for part in _parts(layout)
        if part.needs_engine
        and not _request_for_bound(study, part.group)
        and all(
            study.analysis.shape_class(value) in ("static", "input_dependent")
            for value in (*part.group.inputs, *part.group.outputs)
        )
    ]


def _parts(layout: Layout) -> list[Part]:
    study, parts = layout.study, []
    for number, group in enumerate(layout.plan.groups):
        inputs = tuple(_input(study, value, value.name in group.shape_inputs) for value in group.inputs)
        extracted = functools.cache(functools.partial(extract, group, study.analysis, "partition"))
        parts.append(Part(f"p{number}", group, study, inputs, extracted))
    return parts


def trial_profiles(study: Study, region: Region) -> Profiles | None:
    """For a region that no parser has seen, so any input may set a shape. None where a bound is missing."""
    profiles = tuple(
        {name_of(v): b.profile(v, with_values=True) for v in region.inputs} for b in study.bounds
    )
    complete = tuple({name: profile for name, profile in each.items() if profile} for each in profiles)
    return complete if complete == profiles else None


def _input(study: Study, value: ir.Value, sets_shape: bool) -> PartitionInput:
    profiles = [found for bounds in study.bounds if (found := bounds.profile(value, with_values=sets_shape))]
    known = len(profiles) == len(study.bounds)
    return PartitionInput(
        **dict(study.analysis.describe(value)),
        profile=profiles[0] if known else None,
        profiles=tuple(profiles) if known and len(profiles) > 1 else None,
        is_shape_tensor=sets_shape,
    )


def _request_for_bound(study: Study, group: Group) -> str | None:
    named = {name for given in study.job.space.ranges for name in given.values}
    for value, bounds in ((value, bounds) for value in group.inputs for bounds in study.bounds):
        # Contents that only the backend reads as a shape are not worth asking for: repair moves the reader.
        optional = value.name in study.analysis.followed and value.name not in named
        for root in bounds.missing(value, with_values=value.name in group.shape_inputs and not optional):
            if root.is_value:
                count = sum(
                    other.tensor == root.tensor and other.is_value
                    for other in study.analysis.symbols.roots.values()
                )
                field, ends = "values", {"min": [1] * count, "opt": [100] * count, "max": [1000] * count}
                effect = "a shape" if root.tensor == value.name else f"the shape of '{value.name}'"
                subject = f"The contents of '{root.tensor}' set {effect}, and have no range"
            else:
                origin = next((other for other in study.analysis.dims if other.name == root.tensor), value)
                dims = study.analysis.dims[origin] or ()
                extents = [bounds.extent(dim) or (1, 100, 1000) for dim in dims]
                field, ends = (
                    "shapes",
                    {end: [e[k] for e in extents] for k, end in enumerate(("min", "opt", "max"))},
                )
                subject = f"No bound on axis {root.index} of '{root.tensor}' follows from the inputs' ranges"
            example = json.dumps({field: {root.tensor: ends}})
            return f"{subject}. An engine needs one: send samples to compile with, or a range like {example}."
    return None
