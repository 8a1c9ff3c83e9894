"""`seamline.optimize` and `seamline.plan`: one job, with no server."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seamline.errors import (
    InputError,
    InvalidDatasetError,
    InvalidModelError,
    InvalidOptionsError,
    ReportedError,
    error_from,
)
from seamline.pipeline.admission import check_backends
from seamline.pipeline.isolated import Runner
from seamline.pipeline.task import Task
from seamline.report.reading import read_report
from seamline.schema.artifacts import is_artifact_name
from seamline.schema.options import Kind, Options
from seamline.schema.progress import Progress
from seamline.schema.report import Report
from seamline.schema.settings import PipelineSettings

if TYPE_CHECKING:
    import onnx

StrPath = str | os.PathLike[str]


def optimize(
    model: StrPath | onnx.ModelProto,
    output: StrPath,
    options: Options | Mapping[str, Any] | None = None,
    *,
    samples: StrPath | None = None,
    on_progress: Callable[[Progress], None] | None = None,
) -> Report:
    """Compile `model`, write the artifacts into the folder `output`, and return the report.

    A failed verification or gate raises `VerificationError` or `GateError` once the reports are written;
    the error's `report` is the report. Nothing that is passed in is changed.
    """
    return _run(model, output, _options(options, None), samples, on_progress)


def plan(
    model: StrPath | onnx.ModelProto,
    output: StrPath | None = None,
    options: Options | Mapping[str, Any] | None = None,
    *,
    samples: StrPath | None = None,
    on_progress: Callable[[Progress], None] | None = None,
) -> Report:
    """Like `optimize`, but nothing is built or run, and only reports are written."""
    return _run(model, output, _options(options, "plan"), samples, on_progress)


def _options(given: Options | Mapping[str, Any] | None, kind: Kind | None) -> Options:
    options = given if isinstance(given, Options) else Options.parse(given or {})
    return options.model_copy(update={"kind": kind}) if kind else options


def _run(
    model: StrPath | onnx.ModelProto,
    output: StrPath | None,
    options: Options,
    samples: StrPath | None,
    on_progress: Callable[[Progress], None] | None,
) -> Report:
    config = PipelineSettings.read().pipeline_config()
    check_backends(options, config)
    is_path = isinstance(model, str | os.PathLike)
    given = _existing(model, InvalidModelError) if isinstance(model, str | os.PathLike) else None
    dataset = None if samples is None else _existing(samples, InvalidDatasetError)
    baseline = _baseline(options.gates.no_regression_against)
    target = None if output is None else _folder(Path(output).absolute())
    # Beside the output, so that artifacts arrive by renaming: whole, or not at all.
    with Runner(config) as runner, tempfile.TemporaryDirectory(prefix=".seamline-", dir=target) as temporary:
        staging, workspace = _folder(Path(temporary, "output")), _folder(Path(temporary, "work"))
        task = Task(
            model=given or _write_proto(model, Path(temporary, "model.onnx")),
            samples=dataset,
            options=options,
            output=staging,
            workspace=workspace,
            model_name=given.name if given else "",
            neighbours=is_path,
            baseline=baseline,
            config=config,
        )
        report = runner.run(task, on_progress=on_progress)
        if target is not None:
            _publish(staging, target, task)
    if report.failure is not None:
        error = error_from(report.failure.code, report.failure.detail)
        if isinstance(error, ReportedError):
            error.report = report
        raise error
    return report


def _existing(path: StrPath, error: type[InputError]) -> Path:
    if not Path(path).exists():
        raise error(f"There is no file '{os.fspath(path)}'.")
    return Path(path).absolute()


def _folder(path: Path) -> Path:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"'{path}' cannot be the output folder: {error.strerror}.") from None
    if not os.access(path, os.W_OK | os.X_OK):
        raise InputError(f"'{path}' cannot be the output folder: it is not writable.")
    return path


def _write_proto(model: Any, path: Path) -> Path:
    try:
        path.write_bytes(model.SerializeToString())
    except AttributeError:
        raise InvalidModelError(f"Pass a path or an onnx.ModelProto, not a {type(model).__name__}.") from None
    return path


def _baseline(path: str | None) -> Report | None:
    try:
        return None if path is None else read_report(Path(path))
    except InputError as error:
        hint = "Without a server, give the path of a report.json."
        raise InvalidOptionsError(f"gates.no_regression_against: {error.detail} {hint}") from None


def _publish(staging: Path, target: Path, task: Task) -> None:
    """A compile also removes an earlier job's artifacts, which the new report would seem to describe."""
    fresh = {path.name for path in staging.iterdir()}
    for path in target.iterdir():
        if path.resolve() == task.model.resolve():
            if path.name in fresh:
                raise InputError(f"Writing '{path}' would replace the model. Choose another output folder.")
        elif task.options.kind == "compile" and is_artifact_name(path.name) and path.name not in fresh:
            with contextlib.suppress(OSError):
                path.unlink()
    for name in fresh:
        (staging / name).replace(target / name)
