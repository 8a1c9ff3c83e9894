"""`seamline.optimize` and `seamline.plan`: one job, with no server."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seamline.errors import (
    InputError,
    InvalidDatasetError,
    InvalidModelError,
    InvalidOptionsError,
    ReportedError,
    SeamlineError,
)
from seamline.fetch import fetch_model, is_address
from seamline.folder_cache import FolderCache
from seamline.local.reuse import JobCache
from seamline.pipeline.admission import check_backends
from seamline.pipeline.entry.process import Runner
from seamline.pipeline.task import Baseline, Task
from seamline.report.folder import JobIdentity, baseline_of, output_folder
from seamline.report.reading import model_beside, read_report
from seamline.report.wording import size
from seamline.schema.config import PipelineConfig
from seamline.schema.job import parse_labels
from seamline.schema.options import Kind, Options
from seamline.schema.progress import Progress
from seamline.schema.report import Report
from seamline.schema.settings import LocalSettings

if TYPE_CHECKING:
    import onnx

StrPath = str | os.PathLike[str]


def optimize(
    model: StrPath | onnx.ModelProto,
    output: StrPath,
    options: Options | Mapping[str, Any] | None = None,
    *,
    samples: StrPath | None = None,
    calibration: StrPath | None = None,
    labels: Mapping[str, str] | None = None,
    on_progress: Callable[[Progress], None] | None = None,
) -> Report:
    """Compile `model`, write the artifacts into the folder `output`, and return the report.

    `model` may be an hf:// or s3:// address, which is downloaded with this process's credentials.

    A failed verification or gate raises `VerificationError` or `GateError` once the reports are written;
    the error's `report` is the report. Nothing that is passed in is changed.
    """
    return _run(model, output, options, None, samples, calibration, labels, on_progress)


def plan(
    model: StrPath | onnx.ModelProto,
    output: StrPath | None = None,
    options: Options | Mapping[str, Any] | None = None,
    *,
    samples: StrPath | None = None,
    calibration: StrPath | None = None,
    labels: Mapping[str, str] | None = None,
    on_progress: Callable[[Progress], None] | None = None,
) -> Report:
    """Like `optimize`, but nothing is built or run, and only reports are written."""
    return _run(model, output, options, "plan", samples, calibration, labels, on_progress)


def _options(given: Options | Mapping[str, Any] | None, kind: Kind | None) -> Options:
    options = given if isinstance(given, Options) else Options.parse(given or {})
    return options.model_copy(update={"kind": kind}) if kind else options


def _run(
    model: StrPath | onnx.ModelProto,
    output: StrPath | None,
    options: Options | Mapping[str, Any] | None,
    kind: Kind | None,
    samples: StrPath | None,
    calibration: StrPath | None,
    labels: Mapping[str, str] | None,
    on_progress: Callable[[Progress], None] | None,
) -> Report:
    identity = JobIdentity()
    with output_folder(output, (model, samples, calibration), baseline_of(options), identity) as staging:
        identity.labels = checked = parse_labels(labels or {})
        settings = LocalSettings.read()
        config = settings.pipeline_config()
        task = _task(model, _options(options, kind), samples, calibration, staging, config, on_progress)
        task = task.model_copy(update={"labels": checked})
        report = _result(task, settings, on_progress)
    if report.failure is not None:
        error = report.failure.to_error()
        if isinstance(error, ReportedError):
            error.report = report
        raise error
    return report


def _result(task: Task, settings: LocalSettings, on_progress: Callable[[Progress], None] | None) -> Report:
    cache = _open_cache(task, settings)
    if cache and (report := cache.restore_result()):
        if on_progress:
            on_progress(Progress(stage="package", fraction=1, message="Reusing an earlier run's result"))
        return report
    task = task.model_copy(update={"source_sha256": cache.model_sha256 if cache else None})
    with Runner(task.config) as runner:
        report = runner.run(task, on_progress=on_progress, cache=cache)
    if cache:
        cache.store_result(report)
    return report


def _open_cache(task: Task, settings: LocalSettings) -> JobCache | None:
    if not task.options.cache or not settings.max_cache_bytes:
        return None
    try:
        return JobCache(FolderCache.of(settings), task)
    except (SeamlineError, OSError):
        # Without every digest nothing can be trusted. The pipeline says what is wrong with a file.
        return None


def _task(
    model: StrPath | onnx.ModelProto,
    options: Options,
    samples: StrPath | None,
    calibration: StrPath | None,
    staging: Path,
    config: PipelineConfig,
    on_progress: Callable[[Progress], None] | None,
) -> Task:
    check_backends(options, config)
    if is_address(model):
        model = _fetched(str(model), staging.with_name("fetched"), on_progress)
    given = _existing(model, InvalidModelError) if isinstance(model, str | os.PathLike) else None
    (workspace := staging.with_name("work")).mkdir()
    return Task(
        model=given or _write_proto(model, staging.with_name("model.onnx")),
        samples=None if samples is None else _existing(samples, InvalidDatasetError),
        calibration=None if calibration is None else _existing(calibration, InvalidDatasetError),
        options=options,
        output=staging,
        workspace=workspace,
        model_name=given.name if given else "",
        neighbours=given is not None,
        baseline=_baseline(options.gates.no_regression_against),
        config=config,
    )


def _fetched(address: str, folder: Path, on_progress: Callable[[Progress], None] | None) -> Path:
    def tell(name: str, done: int, total: int) -> None:
        # By tenths, since each new message is a line in a CI system's log.
        if on_progress:
            message = f"Downloading {name}, {10 * done // total * 10 if total else 100}% of {size(total)}"
            on_progress(Progress(stage="load", fraction=0, message=message))

    return fetch_model(address, folder, tell)


def _existing(path: StrPath, error: type[InputError]) -> Path:
    if not Path(path).exists():
        raise error(f"There is no file '{os.fspath(path)}'.")
    return Path(path).absolute()


def _write_proto(model: Any, path: Path) -> Path:
    try:
        path.write_bytes(model.SerializeToString())
    except AttributeError:
        raise InvalidModelError(f"Pass a path or an onnx.ModelProto, not a {type(model).__name__}.") from None
    return path


def _baseline(path: str | None) -> Baseline | None:
    if path is None:
        return None
    try:
        return Baseline(name=path, report=read_report(Path(path)), model=model_beside(Path(path)))
    except InputError as error:
        hint = "Without a server, give the path of a report.json."
        hint += " Releases are on a server." if "@" in path else ""
        raise InvalidOptionsError(f"gates.no_regression_against: {error.detail} {hint}") from None
