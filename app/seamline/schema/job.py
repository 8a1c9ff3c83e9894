"""The documents that the service and its clients exchange."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BeforeValidator, Field, JsonValue, StringConstraints, ValidationError

from seamline.errors import InvalidOptionsError
from seamline.schema.base import Frozen, Strict, explain, in_words
from seamline.schema.description import DatasetDescription, ModelDescription
from seamline.schema.device import Device
from seamline.schema.options import Kind, Options
from seamline.schema.progress import Stage
from seamline.schema.report import Failure, Summary

T = TypeVar("T")

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
ENDED: tuple[State, ...] = ("succeeded", "failed", "cancelled")

LabelName = Annotated[
    str,
    StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_./-]{0,62}$"),
    in_words("a name has up to 63 letters, digits and _ . / -, and begins with a letter or a digit"),
]
LabelValue = Annotated[str, StringConstraints(max_length=500), Field(coerce_numbers_to_str=True)]
Labels = Annotated[dict[LabelName, LabelValue], Field(max_length=32, fail_fast=True)]


class _Labelled(Strict):
    labels: Labels


def parse_labels(labels: Mapping[str, str]) -> dict[str, str]:
    """For a job without a server, by the rules of one with."""
    try:
        return _Labelled.model_validate({"labels": labels}).labels
    except ValidationError as error:
        raise InvalidOptionsError(explain(error)) from None


class Page(Frozen, Generic[T]):
    items: tuple[T, ...]
    next_cursor: str | None = Field(None, description="Pass it as `cursor` for the next page.")


class _Uploaded(Frozen):
    """As the last base class, it puts `id` first in the JSON, where a shell script can cut it out."""

    id: str = Field(description="The SHA-256 of the uploaded file.")
    name: str = Field(description="The file's name at its latest upload.")
    size: int
    created_at: datetime


class Model(ModelDescription, _Uploaded):
    pass


class Dataset(DatasetDescription, _Uploaded):
    pass


class Webhook(Strict):
    """Where to POST a job when it has ended, or each move of a project's aliases."""

    url: str = Field(max_length=2000, description="Its host must be one that the operator allows.")
    secret: str | None = Field(
        None, max_length=200, repr=False, description="'whsec_' and base64. Default: the operator's."
    )


def _spell_out_webhook(data: Any) -> Any:
    return {"url": data} if isinstance(data, str) else data


class JobRequest(Options):
    """Options, and what only the service knows about."""

    model_id: str = Field(max_length=200)
    dataset_id: str | None = Field(None, max_length=200)
    calibration_dataset_id: str | None = Field(None, max_length=200, description="To calibrate on.")
    priority: int = Field(0, ge=-100, le=100, description="Within a project, higher starts first.")
    labels: Labels = Field({}, description="To filter jobs by.")
    webhook: Annotated[
        Webhook | None, BeforeValidator(_spell_out_webhook, json_schema_input_type=Webhook | str | None)
    ] = None

    def options(self) -> Options:
        """The part that the pipeline sees."""
        given = self.model_fields_set & Options.model_fields.keys()
        return Options(**{name: getattr(self, name) for name in given})


class Job(Frozen):
    id: str
    state: State
    kind: Kind
    model_id: str
    model_name: str = ""
    dataset_id: str | None = None
    calibration_dataset_id: str | None = None
    options: dict[str, JsonValue] = Field(description="As given, with the backend filled in.")
    priority: int = 0
    labels: dict[str, str] = {}
    baseline_id: str | None = Field(None, description="The job that `gates.no_regression_against` led to.")
    baseline_release: str | None = Field(
        None, description="If it named a release: NAME@VERSION at submission."
    )
    stage: Stage | None = None
    progress: float = Field(0.0, description="From 0 to 1. It starts over when another worker takes over.")
    message: str = Field("", description="The latest line of the log.")
    waiting_for: str | None = Field(None, description="Set while no live worker can serve the job.")
    attempts: int = Field(0, description="How often a worker has started it.")
    worker_id: str | None = None
    reused_from: str | None = Field(None, description="The earlier job whose result this one repeats.")
    error: Failure | None = None
    summary: Summary | None = Field(None, description="From the report, once there is one.")
    submitted_by: str = ""
    created_at: datetime
    started_at: datetime | None = None
    ended_at: datetime | None = None

    @property
    def ended(self) -> bool:
        return self.state in ENDED


class Event(Frozen):
    """One line of a job's log. A job's last event, and no other, has an ended state."""

    id: int = Field(description="Counts from 1 within the job.")
    type: Literal["state", "progress", "log"]
    at: datetime
    state: State
    stage: Stage | None = None
    progress: float = 0.0
    message: str


class Artifact(Frozen):
    name: str
    size: int
    sha256: str


class Delivery(Frozen):
    """How a webhook's message has fared."""

    url: str
    state: Literal["waiting", "pending", "delivered", "failed"] = Field(
        description="'waiting' until the job ends, then 'pending' while attempts remain."
    )
    attempts: int
    detail: str = Field("", description="What the latest attempt met.")


class WorkerBackend(Frozen):
    name: str
    version: str
    needs_gpu: bool = False
    makes_engines: bool = False
    executes_engines: bool = False


class Worker(Frozen):
    id: str = Field(description="New at each start.")
    host: str
    versions: dict[str, str] = Field(description="Of Seamline and the libraries that shape a result.")
    backends: tuple[WorkerBackend, ...]
    device: Device | None = None
    slots: int = Field(description="How many jobs it runs at once.")
    running: int = 0
    draining: bool = Field(False, description="It finishes what it has, and takes no more.")
    started_at: datetime
    seen_at: datetime


class Usage(Frozen):
    """What a project uses, and may use. A null limit is no limit."""

    project: str
    stored_bytes: int = Field(description="Of its models, datasets and artifacts.")
    max_stored_bytes: int | None
    queued_jobs: int
    max_queued_jobs: int
    running_jobs: int
