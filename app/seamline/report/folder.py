"""A job's output folder. It describes the latest job and no other, however that job ended."""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seamline.errors import DiskFullError, InputError, SeamlineError, is_disk_full
from seamline.report.junit import render_junit_failure
from seamline.report.markdown import render_markdown_failure
from seamline.report.reading import read_report
from seamline.schema.artifacts import PARTITIONED_FILES, is_artifact_name
from seamline.schema.report import Failure

StrPath = str | os.PathLike[str]

_REPORT = "report.json"
# Where a report goes that may not take the place of its own baseline.
_NEW_REPORT = "report.new.json"
_VERDICTS = ("summary.md", "junit.xml")
_UNFINISHED = Failure(code="unfinished", detail="The job is still running, or its process was killed.")


@dataclass
class JobIdentity:
    """For the summary.md of a job that ends without a report. Fill it in as it becomes known."""

    id: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)


@contextlib.contextmanager
def output_folder(
    folder: StrPath | None,
    inputs: Sequence[object] = (),
    baseline: StrPath | None = None,
    job: JobIdentity | None = None,
) -> Iterator[Path]:
    """Remove an earlier job's files, and yield an empty folder for this job's. Its parent is for scratch.

    They move into `folder` when the block ends. Until then, and if it raises, junit.xml and summary.md
    there say that the job failed. The paths among `inputs`, the model's first, and `baseline` are kept.
    """
    if folder is None:
        with _staging(None) as staging:
            yield staging
        return
    job = job or JobIdentity()
    with _writing(Path(folder)):
        Path(folder).mkdir(parents=True, exist_ok=True)
        owned = _Folder.of(Path(folder).resolve(), inputs, baseline)
        owned.reset(None if owned.is_read else _UNFINISHED, job)
    try:
        with _staging(owned.path) as staging:
            yield staging
            with _writing(Path(folder)):
                owned.publish(staging)
    except BaseException as error:
        with contextlib.suppress(OSError):
            owned.reset(_failure(error), job)
        raise


def baseline_of(options: Any) -> StrPath | None:
    """What `gates.no_regression_against` names, also in options that are not valid."""
    for key in ("gates", "no_regression_against"):
        options = options.get(key) if isinstance(options, Mapping) else getattr(options, key, None)
    return options if isinstance(options, str | os.PathLike) else None


@dataclass(frozen=True)
class _Folder:
    path: Path
    model_name: str
    inputs: frozenset[str]
    """The names of the files here that the job reads, its baseline aside."""
    baselines: frozenset[str]
    """The baseline's report and its model, which stay or go together."""
    is_read: bool
    """It lies in a folder that is an input, whose reader would meet any file written here."""

    @classmethod
    def of(cls, path: Path, inputs: Sequence[object], baseline: StrPath | None) -> _Folder:
        paths = [Path(given) for given in inputs if isinstance(given, str | os.PathLike)]
        files = _ours(path)
        reports = (Path(baseline), Path(baseline, _REPORT)) if baseline else ()
        baselines = {file.name for file in files if any(_is_same(file, report) for report in reports)}
        return cls(
            path,
            paths[0].name if paths and isinstance(inputs[0], str | os.PathLike) else "",
            frozenset(file.name for file in files if any(_is_part_of(file, given) for given in paths)),
            frozenset({*baselines, *PARTITIONED_FILES} if _REPORT in baselines else baselines),
            any(_is_same(above, given) for above in (path, *path.parents) for given in paths),
        )

    def reset(self, failure: Failure | None, job: JobIdentity) -> None:
        kept = self.inputs | self.baselines
        for file in _ours(self.path):
            if file.name not in kept:
                file.unlink(missing_ok=True)
        if failure is None:
            return
        summary = render_markdown_failure(self.model_name, failure, job.id, job.labels)
        for name, text in zip(
            _VERDICTS, (summary, render_junit_failure(self.model_name, failure)), strict=True
        ):
            if name not in kept:
                (self.path / name).write_bytes(text.encode())

    def publish(self, staging: Path) -> None:
        # The verdicts come last, so that none passes before the files that it is about are there.
        fresh = {f.name: f for f in sorted(staging.iterdir(), key=lambda file: file.name in _VERDICTS)}
        stale: set[str] = set()
        if _REPORT in self.baselines and _is_next_baseline(staging, self.path):
            stale = {*PARTITIONED_FILES} - fresh.keys() - self.inputs
        elif _REPORT in self.baselines:
            fresh = {_NEW_REPORT if name == _REPORT else name: file for name, file in fresh.items()}
            fresh = {name: file for name, file in fresh.items() if name not in PARTITIONED_FILES}
        if clashes := fresh.keys() & self.inputs:
            raise InputError(
                f"Writing '{self.path / min(clashes)}' would replace the job's input. Choose another folder."
            )
        for name in stale:
            (self.path / name).unlink(missing_ok=True)
        for name, file in fresh.items():
            file.replace(self.path / name)


def _ours(folder: Path) -> list[Path]:
    reports = {_REPORT, _NEW_REPORT, "report.html", *_VERDICTS}
    named = (path for path in folder.iterdir() if path.name in reports or is_artifact_name(path.name))
    return [path for path in named if not path.is_dir()]


def _is_same(file: Path, other: Path) -> bool:
    try:
        return file.samefile(other)
    except (OSError, ValueError):
        return False


def _is_part_of(file: Path, given: Path) -> bool:
    """Whether `file` is the input `given`, the model in that folder, or that model's external data."""
    if _is_same(file, given):
        return True
    if file.suffix not in (".onnx", ".data"):
        return False
    with contextlib.suppress(OSError, ValueError):
        if given.is_dir() and file.is_relative_to(given.resolve()):
            models = [path for path in given.rglob("*") if path.suffix.lower() == ".onnx"]
            others = [path for path in models if not is_artifact_name(path.name)]
            return not others or any(_is_part_of(file, model) for model in others)
        if file.suffix == ".data" and given.is_file() and file.is_relative_to(given.resolve().parent):
            with given.open("rb") as model, mmap.mmap(model.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return data.find(file.name.encode()) >= 0
    return False


def _is_next_baseline(staging: Path, folder: Path) -> bool:
    """Were a failed job the next baseline, running it again would pass."""
    new = read_report(staging)
    return new.failure is None and (new.kind == "compile" or read_report(folder).kind == "plan")


@contextlib.contextmanager
def _staging(folder: Path | None) -> Iterator[Path]:
    """Inside the folder, so that files arrive by renaming: whole, or not at all."""
    # A reader of a folder of samples passes over names that begin so.
    with tempfile.TemporaryDirectory(prefix="._seamline-", dir=folder) as scratch:
        (staging := Path(scratch, "output")).mkdir()
        yield staging


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = DiskFullError if is_disk_full(error) else InputError
        raise kind(f"'{folder}' cannot be the output folder: {error.strerror}.") from None


def _failure(error: BaseException) -> Failure:
    if isinstance(error, SeamlineError):
        return Failure.of(error)
    if isinstance(error, KeyboardInterrupt):
        return Failure(
            code="interrupted", detail=" ".join(["Interrupted.", *getattr(error, "__notes__", ())])
        )
    return Failure(code=SeamlineError.code, detail=f"{type(error).__name__}: {error}")
