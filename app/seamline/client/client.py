"""The client's calls."""

from __future__ import annotations

import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from seamline.client import events, transfer
from seamline.client.connection import Connection, Retries, segment
from seamline.client.payload import dataset_payload, model_payload
from seamline.client.releases import Releases
from seamline.client.tokens import Credential, TokenSource
from seamline.errors import JobCancelledError, ReportedError, SeamlineError
from seamline.fetch import fetch_model, is_address
from seamline.report.folder import JobIdentity, baseline_of, output_folder
from seamline.schema.api import Link
from seamline.schema.diff import Diff
from seamline.schema.job import Artifact, Dataset, Event, Job, JobRequest, Model, Page, State, parse_labels
from seamline.schema.options import Options
from seamline.schema.report import Report

StrPath = str | os.PathLike[str]
GivenOptions = Options | Mapping[str, Any] | None

_DEFAULT_SERVER = "http://127.0.0.1:8000"
_POLL_SECONDS = 30.0
_CANCEL_SECONDS = 5.0


class Client:
    """Calls raise the errors of `seamline.errors`, and retry while the server is away."""

    def __init__(
        self,
        server: str | None = None,
        *,
        key: str | TokenSource | None = None,
        retry_seconds: float | None = None,
        on_retry: Callable[[str], None] | None = None,
        on_transfer: Callable[[transfer.Transfer], None] | None = None,
    ) -> None:
        """`server` defaults to SEAMLINE_SERVER, and `key` to SEAMLINE_API_KEY or a token source's variable.

        A `key` that is a function is asked again as its tokens expire.
        """
        server = server or os.environ.get("SEAMLINE_SERVER") or _DEFAULT_SERVER
        self._server = Connection(server, Credential(key), retry_seconds, on_retry)
        self._on_transfer = on_transfer or (lambda _: None)
        self.releases = Releases(self._server, self._on_transfer)
        # An output folder may hold them.
        self._uploaded: dict[Path, None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.close()

    def optimize(
        self,
        model: StrPath,
        output: StrPath | None,
        options: GivenOptions = None,
        *,
        samples: StrPath | None = None,
        calibration: StrPath | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int = 0,
        on_submit: Callable[[Job], None] | None = None,
        on_event: Callable[[Event], None] | None = None,
    ) -> Report:
        """Upload, submit, follow and download. If it is interrupted, it cancels its job."""
        identity = JobIdentity()
        with output_folder(output, (model, samples, calibration), baseline_of(options), identity) as staging:
            identity.labels = parse_labels(labels or {})
            _request("", options, (None, None), labels, priority, None)
            datasets = [
                None if each is None else self.upload_dataset(each).id for each in (samples, calibration)
            ]
            uploaded = self._upload_model(model, staging.parent)
            request = _request(uploaded.id, options, datasets, labels, priority, None)
            key, job = str(uuid.uuid4()), None
            try:
                job = self._submit(request, key)
                identity.id = job.id
                if on_submit:
                    on_submit(job)
                job = self._follow(job.id, on_event)
            except KeyboardInterrupt as interrupt:
                interrupt.add_note(self._abandon(job, request, key))
                raise
            report = self._collect(job, None if output is None else staging)
        return _passed(job, report)

    def upload_model(self, path: StrPath) -> Model:
        """An .onnx file with its external data, a folder that holds one, or an archive.

        One at an hf:// or s3:// address is first downloaded here, with this process's credentials.
        """
        return self._upload_model(path, None)

    def upload_dataset(self, path: StrPath) -> Dataset:
        """An .npz, Polygraphy's JSON, or a folder or archive of samples."""
        self._uploaded[Path(path).absolute()] = None
        return transfer.upload(
            self._server, "dataset", Dataset, dataset_payload(Path(path)), self._on_transfer
        )

    def submit(
        self,
        model_id: str,
        options: GivenOptions = None,
        *,
        dataset_id: str | None = None,
        calibration_dataset_id: str | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int = 0,
        webhook: str | Mapping[str, str] | None = None,
        idempotency_key: str | None = None,
    ) -> Job:
        request = _request(model_id, options, (dataset_id, calibration_dataset_id), labels, priority, webhook)
        return self._submit(request, idempotency_key or str(uuid.uuid4()))

    def job(self, job_id: str) -> Job:
        return self._server.call(Job, "GET", _path(job_id))

    def jobs(self, *, state: State | None = None, labels: Mapping[str, str] | None = None) -> Iterator[Job]:
        """Newest first. Pages are fetched as they are needed."""
        query: dict[str, Any] = {"label": [f"{name}={value}" for name, value in (labels or {}).items()]}
        if state is not None:
            query["state"] = state
        return self._server.items(Page[Job], "/v1/jobs", **query)

    def events(self, job_id: str, *, after: int = 0) -> Iterator[Event]:
        """The job's log as it grows, each event once, until the job has ended."""
        return events.follow(self._server, _path(job_id), after)

    def wait(self, job_id: str, timeout: float | None = None) -> Job:
        """The job, once it has ended or `timeout` seconds have passed."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        retries = Retries(self._server)
        while True:
            with retries:
                # A new token, too, may expire during a wait. So only its refusal without one is final.
                left = 0 if retries.was_refused else max(0, deadline - time.monotonic())
                query = {"wait": f"{min(_POLL_SECONDS, left):.3f}"}
                job = self._server.call_once(Job, "GET", _path(job_id), params=query)
                retries.reset()
                if job.ended or time.monotonic() >= deadline:
                    return job

    def result(
        self, job_id: str, output: StrPath | None = None, *, on_event: Callable[[Event], None] | None = None
    ) -> Report:
        """Wait, download the artifacts into `output`, and then return the report or raise the job's error."""
        identity = JobIdentity(job_id)
        with output_folder(output, (None, *self._uploaded), job=identity) as staging:
            job = self._follow(job_id, on_event)
            identity.labels = job.labels
            report = self._collect(job, None if output is None else staging)
        return _passed(job, report)

    def cancel(self, job_id: str) -> Job:
        return self._server.call(Job, "POST", f"{_path(job_id)}/cancel")

    def report(self, job_id: str) -> Report:
        return self._server.call(Report, "GET", f"{_path(job_id)}/report")

    def diff(self, before_id: str, after_id: str) -> Diff:
        return self._server.call(Diff, "GET", f"{_path(after_id)}/diff", params={"against": before_id})

    def artifacts(self, job_id: str) -> list[Artifact]:
        return self._server.call(list[Artifact], "GET", f"{_path(job_id)}/artifacts")

    def download(self, job_id: str, folder: StrPath, names: Iterable[str] | None = None) -> list[Path]:
        """All artifacts, or the named ones, each checked against its SHA-256."""
        listed = self.artifacts(job_id)
        return transfer.download_all(
            self._server, _path(job_id), listed, names, Path(folder), self._on_transfer
        )

    def link(self, job_id: str, name: str = "report.html", *, seconds: int | None = None) -> Link:
        """A short-lived address of an artifact that needs no key."""
        query = {} if seconds is None else {"seconds": seconds}
        return self._server.call(
            Link, "POST", f"{_path(job_id)}/artifacts/{segment(name)}/link", params=query
        )

    def _upload_model(self, model: StrPath, scratch: Path | None) -> Model:
        def send(path: Path) -> Model:
            return transfer.upload(self._server, "model", Model, model_payload(path), self._on_transfer)

        def tell(name: str, done: int, size: int) -> None:
            self._on_transfer(transfer.Transfer("download", name, done, size))

        if not is_address(model):
            self._uploaded[Path(model).absolute()] = None
            return send(Path(model))
        with tempfile.TemporaryDirectory(prefix="seamline-", dir=scratch) as folder:
            return send(fetch_model(str(model), Path(folder), tell))

    def _follow(self, job_id: str, on_event: Callable[[Event], None] | None) -> Job:
        if on_event:
            for event in self.events(job_id):
                on_event(event)
        return self.wait(job_id)

    def _collect(self, job: Job, folder: Path | None) -> Report:
        """Raises the error of a job that ended without a report."""
        if job.state == "cancelled":
            raise JobCancelledError(f"Job {job.id} was cancelled.")
        if job.error is not None and job.summary is None:
            raise job.error.to_error()
        if folder is not None:
            self.download(job.id, folder)
        return self.report(job.id)

    def _submit(self, request: JobRequest, key: str) -> Job:
        body = request.model_dump(mode="json", exclude_unset=True)
        return self._server.call(Job, "POST", "/v1/jobs", json=body, headers={"Idempotency-Key": key})

    def _abandon(self, job: Job | None, request: JobRequest, key: str) -> str:
        """Cancel without waiting long for the server, and say how that went."""
        usual, self._server.retry_seconds = self._server.retry_seconds, _CANCEL_SECONDS
        try:
            # The key names the job even if the answer to its submission was lost.
            job = self.cancel((job or self._submit(request, key)).id)
        except SeamlineError as error:
            return f"The job could not be cancelled, and may still run. {error.detail}"
        finally:
            self._server.retry_seconds = usual
        return f"Job {job.id} has ended: {job.state}."


def _passed(job: Job, report: Report) -> Report:
    if job.error is None:
        return report
    error = job.error.to_error()
    if isinstance(error, ReportedError):
        error.report = report
    raise error


def _path(job_id: str) -> str:
    return f"/v1/jobs/{segment(job_id)}"


def _request(
    model_id: str,
    options: GivenOptions,
    datasets: Sequence[str | None],
    labels: Mapping[str, str] | None,
    priority: int,
    webhook: str | Mapping[str, str] | None,
) -> JobRequest:
    parsed = options if isinstance(options, Options) else Options.parse(options or {})
    ids = dict(zip(("dataset_id", "calibration_dataset_id"), datasets, strict=True))
    rest = {**ids, "labels": labels, "priority": priority, "webhook": webhook}
    given = {name: value for name, value in rest.items() if value}
    return JobRequest.parse(parsed.model_dump(exclude_unset=True) | given | {"model_id": model_id})
