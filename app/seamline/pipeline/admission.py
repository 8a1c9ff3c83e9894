"""Everything that can be found wrong with a job before it is queued. Opens no model."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from seamline.backends import registry
from seamline.errors import InputError, InvalidOptionsError, SamplesNeededError, choices, error_from
from seamline.export.registry import check_exports
from seamline.graph.sample_check import check_samples, described_by_input
from seamline.nvidia.device import FIRST_CAPABILITY, capability_number
from seamline.pipeline.candidate_options import candidates_of
from seamline.pipeline.ranges.inputs import overridden, resolve_inputs
from seamline.schema.config import PipelineConfig
from seamline.schema.description import DatasetDescription, Inspection
from seamline.schema.options import Options
from seamline.schema.ranges import Ranges
from seamline.schema.tensor import Tensor


def admit(
    options: Options,
    inspection: Inspection,
    dataset: DatasetDescription | None,
    config: PipelineConfig,
    calibration: DatasetDescription | None = None,
) -> Options:
    """The options with the default backend filled in. Raises an `InputError` for a job that cannot work."""
    options = check_backends(options, config)
    model = inspection.description
    inputs = overridden(model.inputs, options)
    inner = set(inspection.tensor_names)
    for ranges in (options, *options.profiles):
        _check_tensor_names(ranges, {tensor.name: tensor for tensor in inputs}, inner)
    for each in filter(None, (dataset, calibration)):
        check_samples(each, inputs)
    samples = count_samples(inputs, dataset, calibration)
    outputs = [tensor.name for tensor in model.outputs]

    def check(own: Options) -> None:
        check_exports(own, model.model_copy(update={"inputs": inputs}))
        _check_known("tolerances", "output", own.tolerances, outputs)
        _check_known("accuracy.outputs", "output", own.accuracy.outputs if own.accuracy else (), outputs)
        plain = [name for name in own.exclude_nodes if not set(name) & set("*?")]
        _check_known("exclude_nodes", "node", plain, inspection.node_names)
        _check_enough_samples(own, samples)

    _check_each(options, samples, check)
    if (to_baseline := options.gates.regression.accuracy) is not None:
        _check_known("gates.regression.accuracy.outputs", "output", to_baseline.outputs, outputs)
    resolve_inputs(model, options, dataset or calibration)
    return options


def count_samples(inputs: Sequence[Tensor], *datasets: DatasetDescription | None) -> int:
    return sum(len(described_by_input(each, inputs)) for each in datasets if each is not None)


def check_backends(options: Options, config: PipelineConfig) -> Options:
    """The part of `admit` that needs no model."""
    if not options.backends:
        options = options.model_copy(update={"backend": config.default_backend})
    registry.backend_options(options)
    _check_each(options, 0, _check_alone)
    return options


def _check_each(options: Options, samples: int, check: Callable[[Options], None]) -> None:
    for candidate in candidates_of(options, samples):
        try:
            check(candidate.options)
        except InputError as error:
            if not options.candidates:
                raise
            raise error_from(error.code, f"candidates.{candidate.position}: {error.detail}") from None


def _check_alone(options: Options) -> None:
    if options.dequantize and not options.rewrite:
        raise InvalidOptionsError(
            "dequantize rewrites the graph, so it cannot be set while rewrite is false."
        )
    for name in registry.backend_options(options):
        registry.find(name).check_targets(options.targets)
    _check_format(options)
    check_exports(options)


def _check_format(options: Options) -> None:
    first = FIRST_CAPABILITY.get(options.precision, 0) if options.quantises else 0
    if lacking := [target for target in options.targets if capability_number(target) < first]:
        raise InvalidOptionsError(
            f"precision: {options.precision} needs sm{first} or later, which rules out the target "
            f"{lacking[0]}. Leave that out, or choose int8."
        )


def _check_enough_samples(options: Options, count: int) -> None:
    if options.kind == "compile" and options.precision in ("int8", "fp8") and count < 2:
        raise SamplesNeededError(
            f"{options.precision.upper()} needs real inputs: some to calibrate on, and others to judge "
            "the result. Send at least two samples, and better a hundred, as samples or as a calibration set."
        )


def _check_tensor_names(ranges: Ranges, inputs: Mapping[str, Tensor], inner: set[str]) -> None:
    for field, given in (("shapes", ranges.shapes), ("values", ranges.values)):
        for name in given:
            if name not in inputs and name not in inner:
                raise InvalidOptionsError(
                    f"{field}: the model has no input or tensor '{name}'. {choices(name, inputs)}"
                )
    for name, bounds in ranges.values.items():
        if (tensor := inputs.get(name)) is None:
            continue
        if "int" not in tensor.dtype:
            raise InvalidOptionsError(
                f"values.{name}: the input is {tensor.dtype}, but values bound integers."
            )
        if tensor.shape is None:
            continue
        sizes = [dim for dim in tensor.shape if isinstance(dim, int)]
        if len(sizes) == len(tensor.shape) and (count := math.prod(sizes)) != len(bounds.min):
            held = count if count < 2**63 else "far more"
            raise InvalidOptionsError(
                f"values.{name} has {len(bounds.min)} numbers, but the input holds {held}."
            )


def _check_known(field: str, noun: str, given: Iterable[str], valid: Collection[str]) -> None:
    known = set(valid)
    for name in given:
        if name not in known:
            raise InvalidOptionsError(f"{field}: the model has no {noun} '{name}'. {choices(name, valid)}")
