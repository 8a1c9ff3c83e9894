"""What the pipeline is given: one task, and the services that differ between a laptop and a cluster."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from pydantic import Field

from seamline.report.gates import with_gates
from seamline.schema.base import Frozen
from seamline.schema.build import BuildRequest, BuildResult
from seamline.schema.config import PipelineConfig
from seamline.schema.description import DatasetDescription
from seamline.schema.device import Device
from seamline.schema.execution import GpuRequest, GpuResult
from seamline.schema.options import Options
from seamline.schema.report import Report


class Baseline(Frozen):
    """What `gates.no_regression_against` names."""

    name: str = Field(description="A release's NAME@VERSION, a job's id, or a path.")
    report: Report
    model: Path | None = Field(None, description="Its partitioned.onnx, with any weights beside it.")


class Task(Frozen):
    model: Path
    samples: Path | None = None
    dataset: DatasetDescription | None = None
    """What `samples` held when it was stored."""
    calibration: Path | None = None
    calibration_dataset: DatasetDescription | None = None
    options: Options = Options()
    output: Path = Field(description="An empty folder. Each file written directly into it is an artifact.")
    workspace: Path = Field(description="An empty folder for intermediate files. The caller removes it.")
    model_name: str = ""
    job_id: str | None = None
    labels: dict[str, str] = {}
    source_sha256: str | None = Field(None, description="Of `model`, where the caller knows it.")
    neighbours: bool = Field(False, description="Weights may lie beside the model. Never for an upload.")
    baseline: Baseline | None = None
    gpus: dict[str, Device] | None = None
    """The GPU that `Gpus` has for each target, or for "" in a job without any. None: this machine's own."""
    config: PipelineConfig = PipelineConfig()

    def gated(self, report: Report) -> Report:
        """The report with the results of the gates."""
        if self.baseline is None:
            return with_gates(report, self.options.gates, None)
        gates = self.options.gates.model_copy(update={"no_regression_against": self.baseline.name})
        return with_gates(report, gates, self.baseline.report)


def candidate_output(workspace: Path, number: int) -> Path:
    """The folder of a candidate's artifacts. The one above it is the candidate's workspace."""
    return workspace / f"candidate-{number}" / "output"


class Builder(Protocol):
    def build(self, requests: Sequence[BuildRequest]) -> list[BuildResult]:
        """Build independent requests, in any order or at once. The results are in the requests' order."""


class Gpus(Protocol):
    def call(self, request: GpuRequest) -> GpuResult:
        """Have `run_on_gpu` do the work on the target's GPU. Several threads may call at once.

        An output that was not written stays absent. An exception ends the job: it is no engine's fault.
        """


class Cache(Protocol):
    """Files by key. A key is a SHA-256 in hex that covers everything the file depends on."""

    def get(self, key: str, into: Path) -> bool: ...

    def put(self, key: str, source: Path) -> None:
        """The cache may link `source`, so it is never written to again."""
