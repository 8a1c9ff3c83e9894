"""What a job is asked to do."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, ValidationError, model_validator
from pydantic_core import to_jsonable_python

from seamline.errors import InvalidOptionsError, shortened
from seamline.schema.accuracy import Accuracy
from seamline.schema.base import ByName, Items, Strict, explain
from seamline.schema.ranges import Extent, Ranges


def _lower(word: Any) -> Any:
    """A long text is no word of ours in any case, and is not worth a copy."""
    return word.strip().lower() if isinstance(word, str) and len(word) < 200 else word


def _capability(target: Any) -> str:
    match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", str(_lower(target)))
    if match is None:
        raise ValueError(f"'{shortened(str(target))}' is no compute capability; write it like 'sm89'")
    return f"sm{match[1]}{match[2]}"


def _distinct(items: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(items))


AnyCase = BeforeValidator(_lower)
Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8", "int4"]
QUANTISED: tuple[Precision, ...] = ("int8", "fp8", "int4")
CalibrationMethod = Literal["max", "percentile", "entropy", "mse"]
Kind = Literal["compile", "plan"]
Level = Literal["graph", "network", "engine"]
LEVELS: tuple[Level, ...] = get_args(Level)
"""What verification ran for a partition, from the weakest evidence to the strongest."""
Export = Literal["lean", "epcontext", "triton"]
Target = Annotated[str, BeforeValidator(_capability)]
BackendName = Annotated[str, AnyCase]

MOST_CANDIDATES = 32
# What a candidate may set. The rest says what the inputs are, and what any result must be.
_VARYING = frozenset(
    {"precision", "dequantize", "tf32", "allow_narrowing", "backend", "backend_options", "repair_budget"}
    | {"calibration_method", "calibration_percentile", "block_size", "accuracy", "tolerance", "tolerances"}
    | {"exclude_ops", "exclude_nodes", "min_partition_size", "split_data_dependent", "require_full"}
)


class Tolerance(Strict):
    """An element passes if it is within `atol + rtol * scale`; see docs/verification.md for the scale."""

    atol: float = Field(0.0, ge=0)
    rtol: float = Field(0.0, ge=0)


class InputOverride(Strict):
    """Replaces what the model declares for one input."""

    shape: Items[Extent | str] | None = Field(None, description="Sizes and names of dimensions.")
    dtype: Annotated[str, AnyCase] | None = Field(None, description="Cast to the declared type on entry.")


class RepairBudget(Strict):
    """When either is spent, what still fails to build goes to ONNX Runtime."""

    builds: int = Field(400, ge=0, le=10_000)
    seconds: float = Field(1800, ge=0)


class Regression(Strict):
    """How much worse than its baseline a job may be, under the gate `no_regression_against`."""

    max_flop_share_loss: float = Field(0.001, ge=0, le=1, description="Of the model's whole work.")
    max_extra_engines: int = Field(0, ge=0, description="Unless the engines hold more of the work.")
    max_error_factor: float | None = Field(
        None, gt=0, description="For the largest error. Default: 2, and no limit in a narrower precision."
    )
    max_size_factor: float | None = Field(
        None, gt=0, description="For the largest bundle. Default: 1.1, and no limit in a narrower precision."
    )
    max_latency_factor: float = Field(1.1, gt=0, description="For the end-to-end p50.")
    allow_inconclusive: bool = Field(False, description="Of a verification whose baseline's passed.")
    compare_outputs: bool | None = Field(
        None, description="False: the outputs may be anything. Default: if the baseline has its model."
    )
    accuracy: Accuracy | None = Field(
        None, description="Of the outputs against the baseline's. Default: they must be related."
    )

    @model_validator(mode="after")
    def _limits_need_outputs(self) -> Self:
        if self.accuracy is not None and self.compare_outputs is False:
            raise ValueError("accuracy is about the outputs, so compare_outputs cannot be false")
        return self

    @property
    def requires_outputs(self) -> bool:
        """Whether the user asked for the outputs to be compared."""
        return bool(self.compare_outputs) or self.accuracy is not None


class Gates(Strict):
    """Conditions that fail the job when they do not hold, or cannot be evaluated."""

    min_flop_share: float | None = Field(None, ge=0, le=1)
    min_precision_share: float | None = Field(
        None, ge=0, le=1, description="Of the model's work, in the precision asked for or a narrower format."
    )
    max_engines: int | None = Field(None, ge=0)
    no_fallback_ops: Items[str] = Field((), description="Operators that must not fall back.")
    max_error: float | None = Field(None, ge=0, description="The largest absolute error of any output.")
    max_artifact_bytes: int | None = Field(None, ge=0, description="The size of the largest bundle.")
    verification_passed: bool = False
    min_verification_level: Annotated[Level, AnyCase] | None = Field(None, description="For every engine.")
    engines_executed: bool = False
    max_latency_ms: float | None = Field(None, gt=0, description="End to end, p50.")
    min_speedup: float | None = Field(None, gt=0, description="Over ONNX Runtime.")
    no_regression_against: str | None = Field(
        None,
        description="A release as NAME@ALIAS or NAME@VERSION, or an earlier job's id. "
        "Without a server, the path of a job's output folder or of the report.json in it.",
    )
    regression: Regression = Regression()


class TritonOptions(Strict):
    """How the `triton` export is served."""

    dynamic_batching: bool = Field(
        False, description="Run waiting requests as one. The first dimension must be proven to be a batch."
    )
    max_queue_delay_microseconds: int = Field(
        0, ge=0, lt=2**63, description="How long a request may wait for others to join its batch."
    )
    instances: int | None = Field(
        None, ge=1, le=1024, description="Of each partition, on each GPU. Default: Triton's own."
    )


def _candidate(given: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if shared := next((key for key in given if key in Options.model_fields and key not in _VARYING), None):
        raise ValueError(f"all candidates share '{shared}', so set it on the job")
    if "backend" in given and given["backend"] is None:
        raise ValueError("backend: name one, or leave it out")
    try:
        Options.model_validate(given)
    except ValidationError as error:
        raise ValueError(explain(error)) from None
    return given


def _merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    both = (
        key for key, value in over.items() if isinstance(value, dict) and isinstance(under.get(key), dict)
    )
    return {**under, **over, **{key: _merged(under[key], over[key]) for key in both}}


class Options(Ranges):
    """Everything about a job except its model and samples."""

    kind: Annotated[Kind, AnyCase] = Field("compile", description="A plan neither builds nor runs.")
    backend: BackendName | Annotated[Items[BackendName], Field(min_length=1)] | None = Field(
        None, description="One backend, or several: each takes from what the earlier ones left."
    )
    backend_options: Annotated[dict[str, JsonValue], BeforeValidator(to_jsonable_python)] = Field(
        {}, description="The backend's own options; with several backends, keyed by backend."
    )
    profiles: Items[Ranges] = Field(
        (), max_length=16, description="Further profiles. Each inherits the ranges that it does not name."
    )
    headroom: float = Field(2.0, ge=1, le=1000, description="The factor that widens ranges seen on samples.")
    override_inputs: ByName[InputOverride] = {}
    targets: Annotated[Items[Target], AfterValidator(_distinct)] = Field(
        (), max_length=16, description="Compute capabilities, like 'sm89'."
    )
    precision: Annotated[Literal[Precision, "auto"], AnyCase] = Field(
        "fp32", description="auto stands for a candidate in each precision that the targets have."
    )
    candidates: Items[
        Annotated[dict[str, JsonValue], BeforeValidator(to_jsonable_python), AfterValidator(_candidate)]
    ] = Field(
        (), max_length=MOST_CANDIDATES, description="Options to lay over these. The best result is returned."
    )
    calibration_method: Annotated[CalibrationMethod | None, AnyCase] = Field(
        None, description="Default: for INT8 the better of mse and max, for FP8 max."
    )
    calibration_percentile: float = Field(99.99, gt=50, le=100, description="For the method percentile.")
    block_size: Literal[16, 32, 64, 128] = Field(64, description="How many INT4 weights share a scale.")
    dequantize: bool = Field(False, description="Compute a quantised model in floats, on its stored weights.")
    tf32: bool = Field(False, description="Let FP32 products round their operands to TF32.")
    allow_narrowing: bool = Field(False, description="Let engines compute float64 as float32.")
    exclude_ops: Items[str] = ()
    exclude_nodes: Items[str] = Field((), description="Names, or patterns with * and ?.")
    min_partition_size: int | None = Field(
        None, ge=1, description="The fewest nodes in an accelerated partition. Default: cost decides."
    )
    split_data_dependent: bool = Field(True, description="Cut around shapes that depend on data.")
    require_full: bool = Field(False, description="Fail, listing every obstacle, if anything falls back.")
    rewrite: bool = Field(True, description="False: no node is folded, merged or rewritten.")
    repair_budget: RepairBudget = RepairBudget()
    tolerance: Tolerance | None = Field(None, description="For all outputs. Default: by precision.")
    tolerances: ByName[Tolerance] = Field({}, description="By output.")
    accuracy: Accuracy | None = Field(None, description="Limits on cosine, SNR and top-1 agreement.")
    seed: int = Field(0, ge=0, lt=2**63, description="Of generated inputs.")
    exports: Annotated[Items[Annotated[Export, AnyCase]], AfterValidator(_distinct)] = ()
    triton: TritonOptions = TritonOptions()
    gates: Gates = Gates()
    cache: bool = Field(True, description="False: reuse nothing from earlier jobs.")

    @classmethod
    def parse(cls, data: Mapping[str, Any]) -> Self:
        """Validate what a user wrote. The result shares nothing with `data`."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InvalidOptionsError(explain(error)) from None

    def with_candidate(self, given: Mapping[str, JsonValue]) -> Self:
        """The options of one of its candidates. Maps are merged key by key, and all else is replaced."""
        own = self.model_dump(mode="json", include=set(given), exclude_unset=True)
        parsed = Options.parse(_merged(own, given))
        return self.model_copy(update={**{key: getattr(parsed, key) for key in given}, "candidates": ()})

    @property
    def chooses(self) -> bool:
        return bool(self.candidates) or self.precision == "auto"

    @property
    def all_backends(self) -> tuple[str, ...]:
        """Its own and its candidates'."""
        others = (name for given in self.candidates for name in self.with_candidate(given).backends)
        return _distinct((*self.backends, *others))

    @property
    def compares_outputs(self) -> bool:
        """With those of a baseline."""
        gates = self.gates
        return (
            self.kind == "compile"
            and gates.no_regression_against is not None
            and gates.regression.compare_outputs is not False
        )

    @property
    def quantises(self) -> bool:
        return self.precision in QUANTISED

    @property
    def backends(self) -> tuple[str, ...]:
        """The named backends in order; empty when the default is meant."""
        return (self.backend,) if isinstance(self.backend, str) else self.backend or ()
