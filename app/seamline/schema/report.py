"""`report.json`: what was asked, what was achieved, and why they differ."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, JsonValue

from seamline.errors import SeamlineError, error_from
from seamline.schema.accuracy import OutputAccuracy
from seamline.schema.base import Frozen, absent
from seamline.schema.build import Fault
from seamline.schema.description import ModelDescription
from seamline.schema.device import Measurement
from seamline.schema.manifest import FORMAT_VERSION, Outcome, Partition, Toolchain
from seamline.schema.options import CalibrationMethod, Kind, Level, Precision, Tolerance


class Failure(Frozen):
    code: str
    detail: str
    example: dict[str, JsonValue] | None = absent("Options like those that are missing.")

    @classmethod
    def of(cls, error: SeamlineError) -> Failure:
        return cls(code=error.code, detail=error.detail, example=error.example)

    def to_error(self) -> SeamlineError:
        return error_from(self.code, self.detail, self.example)


class Summary(Frozen):
    nodes: int = Field(description="In the uploaded model.")
    engines: int = Field(description="Built, or in a plan expected.")
    flop_share: float = Field(description="Of the work at the opt shapes, in accelerated partitions.")
    weight_share: float = 0.0
    partitions: int = 0
    accelerated_partitions: int = 0
    fallback_nodes: int = 0
    flops: int = 0
    weight_bytes: int = 0
    worth_compiling: bool = True
    verdict: str = Field("", description="The result in a sentence.")
    advice: tuple[str, ...] = Field((), description="What to do next.")


class Fallback(Frozen):
    """A node of the uploaded model that runs in ONNX Runtime."""

    node: str
    op_type: str
    reason: str = Field(description="A stable code such as 'unsupported', or a plugin's own.")
    detail: str
    partition: str = ""
    flops: int = 0


class DataDependence(Frozen):
    """A node at which shapes begin to depend on data."""

    node: str
    op_type: str
    detail: str
    tensors: int = Field(description="How many tensors inherit it.")


class ShapeFindings(Frozen):
    """The tensors that nodes compute, counted by what their shapes depend on."""

    static: int = 0
    input_dependent: int = 0
    data_dependent: int = 0
    sources: tuple[DataDependence, ...] = ()
    unknown: tuple[str, ...] = Field((), description="Nodes at which shape inference lost track.")


class Rewrite(Frozen):
    rule: str
    detail: str
    nodes: tuple[str, ...]


RepairAction = Literal["raise_precision", "rewrite", "narrow", "cut", "fallback"]


class Repair(Frozen):
    """A failed build or check, and what was done about it."""

    fault: Fault
    error: str
    nodes: tuple[str, ...] = Field(description="The smallest cause that was found.")
    action: RepairAction
    detail: str
    builds: int
    seconds: float
    budget_spent: bool = Field(False, description="The search was cut short by repair_budget.")
    reproducer: str | None = Field(None, description="The name of an artifact that shows the fault.")


class KeptPrecise(Frozen):
    node: str
    op_type: str
    reason: str


class RaisedLayer(Frozen):
    node: str
    op_type: str
    snr_db: float = Field(description="Of the outputs on the worst samples, with only this layer quantised.")


class Quantisation(Frozen):
    calibration_method: CalibrationMethod | None = None
    calibration_samples: int = 0
    held_out_samples: int = 0
    layers: tuple[str, ...] = Field((), description="The nodes that are quantised.")
    raised: tuple[RaisedLayer, ...] = Field((), description="Left in floats to meet accuracy, worst first.")
    left_out: tuple[KeptPrecise, ...] = Field((), description="Weighted nodes that the format does not suit.")


class PrecisionReport(Frozen):
    asked: Precision = "fp32"
    achieved: str = Field("fp32", description="A precision, 'mixed', or the upload's quantised format.")
    flop_shares: dict[str, float] = Field(
        {}, description="Of the whole model's work, by format: 'fp16', 'int8', 'int4_weights' and the like."
    )
    tf32: bool = False
    reduced_flop_share: float = Field(0.0, description="Of the accelerated work, in FP16 or BF16.")
    kept_fp32: tuple[KeptPrecise, ...] = ()
    quantisation: Quantisation | None = absent("Only where the job was asked to quantise.")


class Comparison(Frozen):
    """One tensor against the reference, in the case where it came closest to failing."""

    tensor: str
    case: str
    partition: str | None = Field(None, description="Null end to end.")
    target: str | None = absent("Where a GPU executed the engines of a named target.")
    outcome: Outcome
    max_abs_error: float | None = Field(description="Null when it is not a finite number.")
    max_rel_error: float | None = Field(description="Relative to the reference's largest magnitude.")
    tolerance: Tolerance
    by_accuracy: bool = Field(False, description="It is quantised, so the tolerance does not apply.")
    noise: float | None = Field(None, description="How far the reference differs from itself, if measured.")
    detail: str = ""


class Case(Frozen):
    name: str
    origin: Literal["sample", "generated"]
    shapes: dict[str, tuple[int, ...]]
    skipped: str | None = Field(None, description="Why it was not used.")


class Verification(Frozen):
    outcome: Outcome
    level: Level | None = Field(
        None, description="That of the weakest engine. Null where nothing was checked."
    )
    engines_executed: bool = False
    detail: str = ""
    limitations: tuple[str, ...] = Field((), description="What was not checked, and what to do about it.")
    max_abs_error: float | None = Field(None, description="End to end, over all outputs and cases.")
    first_divergence: str | None = Field(None, description="The first partition that is out of tolerance.")
    cases: tuple[Case, ...] = ()
    outputs: tuple[Comparison, ...] = ()
    accuracy: tuple[OutputAccuracy, ...] = ()
    partitions: tuple[Comparison, ...] = ()


class GateResult(Frozen):
    gate: str
    passed: bool
    limit: JsonValue
    actual: JsonValue = Field(description="Null when the gate could not be evaluated.")
    detail: str


class BaselineOutputs(Frozen):
    """This job's partitioned.onnx against the baseline's, on the same inputs."""

    samples: int = Field(0, description="0 where the job had none, and generated inputs were used.")
    accuracy: tuple[OutputAccuracy, ...] = ()
    impossible: str | None = Field(None, description="Why they could not be compared.")
    has_model: bool = Field(True, description="False: the baseline was a report without its model.")


class CandidateResult(Frozen):
    """What came of one candidate. Its figures are null where it did not get that far."""

    name: str
    options: dict[str, JsonValue] = Field(description="What it laid over the job's options.")
    failure: Failure | None = Field(None, description="Why it does not serve.")
    verification: Outcome | None = None
    error: float | None = Field(
        None, description="Of the worst output: its RMS error, relative to its spread."
    )
    cosine: float | None = Field(None, description="Of the worst output.")
    flop_share: float = 0.0
    flop_shares: dict[str, float] = {}
    engines: int = 0
    engine_bytes: int | None = None
    latency_ms: float | None = Field(None, description="End to end, p50. Only with a GPU.")
    repairs: tuple[Repair, ...] = ()
    seconds: float = Field(description="With the shared work that it was the first to need.")


class Choice(Frozen):
    candidate: int = Field(description="The index of the one that the rest of the report is about.")
    measured: bool = Field(description="True if latency decided, and false if a fixed order did.")
    detail: str


class Report(Frozen):
    format_version: int = FORMAT_VERSION
    kind: Kind
    provisional: bool = Field(description="True for a plan: what parses may not build.")
    failure: Failure | None = Field(None, description="Set when verification or a gate failed the job.")
    summary: Summary
    job_id: str | None = Field(None, description="Null without a server.")
    labels: dict[str, str] = {}
    model_name: str = ""
    source_sha256: str
    model: ModelDescription
    options: dict[str, JsonValue]
    versions: dict[str, str]
    toolchains: tuple[Toolchain, ...]
    partitions: tuple[Partition, ...]
    fallbacks: tuple[Fallback, ...]
    unused_nodes: tuple[str, ...] = Field((), description="No output depends on them.")
    shapes: ShapeFindings = ShapeFindings()
    rewrites: tuple[Rewrite, ...] = ()
    repairs: tuple[Repair, ...] = ()
    precision: PrecisionReport = PrecisionReport()
    verification: Verification
    measurement: Measurement | None = absent("End to end, on the slowest target. Only with a GPU.")
    measurements: tuple[Measurement, ...] = Field(
        (), description="End to end, on each target that was timed."
    )
    candidates: tuple[CandidateResult, ...] = Field((), description="Only where the job was to choose.")
    choice: Choice | None = absent()
    gates: tuple[GateResult, ...] = ()
    baseline_outputs: BaselineOutputs | None = absent("Only with the gate `no_regression_against`.")
    artifact_bytes: dict[str, int] = Field({}, description="Of each artifact that is not a report.")
    reused: tuple[str, ...] = Field((), description="Partitions whose engines came from the cache.")
    notes: tuple[str, ...] = ()
    timings: dict[str, float] = Field({}, description="Seconds by stage.")

    @property
    def all_measurements(self) -> tuple[Measurement, ...]:
        """An older report has only `measurement`."""
        return self.measurements or ((self.measurement,) if self.measurement else ())
