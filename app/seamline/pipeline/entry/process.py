"""The pipeline in a child process. Importing this module loads no ONNX or TensorRT library."""

from __future__ import annotations

import functools
import gc
import re
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self, TypedDict, TypeVar, Unpack

from pydantic import Field

from seamline.collector import starting_up
from seamline.errors import ChildError, InvalidDatasetError, InvalidModelError, SeamlineError
from seamline.isolation import Child, in_background
from seamline.isolation.memory import HUGE_PAGES
from seamline.pipeline.entry.parent import Parent
from seamline.pipeline.task import Builder, Cache, Gpus, Task
from seamline.report.choice import MadeCandidate
from seamline.schema.build import BuildRequest
from seamline.schema.config import PipelineConfig
from seamline.schema.description import DatasetDescription, Inspection
from seamline.schema.execution import GpuRequest
from seamline.schema.options import MOST_CANDIDATES
from seamline.schema.progress import Progress
from seamline.schema.report import Report

if TYPE_CHECKING:
    from seamline.pipeline.entry.candidates import CandidateMaker

T = TypeVar("T")

_SHA256 = re.compile("[0-9a-f]{64}")


def inspect_model(path: Path, config: PipelineConfig) -> Inspection:
    with Child("The model's reader", config.memory_bytes) as child, tempfile.TemporaryDirectory() as folder:
        try:
            return child.call(_inspect_model, path, Path(folder), config, seconds=config.inspect_seconds)
        except ChildError as error:
            raise InvalidModelError(f"The model could not be read. {error.detail}") from None


def inspect_dataset(path: Path, config: PipelineConfig) -> DatasetDescription:
    with Child("The dataset's reader", config.memory_bytes) as child:
        try:
            return child.call(_inspect_dataset, path, config, seconds=config.inspect_seconds)
        except ChildError as error:
            raise InvalidDatasetError(f"The dataset could not be read. {error.detail}") from None


class Services(TypedDict, total=False):
    """`builder`, `cache` and `gpus` are called on other threads. An unneeded build may outlast its job."""

    on_progress: Callable[[Progress], None] | None
    builder: Builder | None
    cache: Cache | None
    gpus: Gpus | None
    cancel: threading.Event | None
    on_digest: Callable[[Path, str], None] | None
    """Hears the SHA-256 of files that will not change again."""


class Runner:
    """A child process for one task. It warms up from the moment it is made, so make it early."""

    def __init__(self, config: PipelineConfig) -> None:
        self._child = Child("The job's process", config.memory_bytes, HUGE_PAGES)
        self._child.warm(_warm, config)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._child.close()

    def run(self, task: Task, **services: Unpack[Services]) -> Report:
        """Write the task's artifacts and return its report.

        A failed verification or gate is the report's `failure`. Anything else raises a `SeamlineError`.
        """
        return self._call(_run, task, services)

    def list_candidates(self, task: Task, **services: Unpack[Services]) -> list[str]:
        """The precision of each."""
        return self._call(_list_candidates, task, services)

    def make_candidate(self, task: Task, number: int, **services: Unpack[Services]) -> MadeCandidate:
        """Into `candidate_output`. It shares work with those that this runner made before."""
        return self._call(_make_candidate, task, services, number)

    def _call(self, function: Callable[..., T], task: Task, services: Services, *arguments: Any) -> T:
        builder, cache, gpus = services.get("builder"), services.get("cache"), services.get("gpus")
        on_progress, on_digest = services.get("on_progress"), services.get("on_digest")

        def answer(question: Any) -> Any:
            match question:
                case ["progress", progress] if on_progress:
                    on_progress(Progress.model_validate(progress))
                case ["build", requests] if builder:
                    return in_background(builder.build, [_confined_request(each, task) for each in requests])
                case ["gpu", request] if gpus:
                    return in_background(gpus.call, _confined_gpu_request(request, task))
                case ["get", str(key), str(path)] if cache and key.isalnum():
                    return in_background(cache.get, key, _confined(Path(path), task))
                case ["put", str(key), str(path)] if cache and key.isalnum():
                    return in_background(cache.put, key, _confined(Path(path), task))
                case ["digest", str(path), str(sha256)] if on_digest and _SHA256.fullmatch(sha256):
                    on_digest(Path(path), sha256)
            return None

        parent = Parent(builder is not None, cache is not None, gpus is not None)
        seconds, cancel = task.config.job_seconds, services.get("cancel")
        return self._child.call(
            function, task, parent, *arguments, seconds=seconds, answer=answer, cancel=cancel
        )


def _confined(path: Path, task: Task) -> Path:
    """A child must not make its parent, which holds secrets, touch files outside the workspace."""
    if not path.resolve().is_relative_to(task.workspace.resolve()):
        raise SeamlineError("The job's process named a file outside its workspace.")
    return path


def _confined_request(data: Any, task: Task) -> BuildRequest:
    request = BuildRequest.model_validate(data)
    for path in (request.onnx, request.weights, request.engine, request.timing_cache):
        if path is not None:
            _confined(path, task)
    return request


def _confined_gpu_request(data: Any, task: Task) -> GpuRequest:
    request = GpuRequest.model_validate(data)
    for path in (*request.inputs.values(), *request.outputs.values()):
        _confined(path, task)
    return request


# The rest runs in the child.


_makers: list[CandidateMaker] = []


@functools.cache
def _local_builder(config: PipelineConfig) -> Any:
    from seamline.pipeline.build.local import LocalBuilder

    return LocalBuilder(config)


@starting_up()
def _warm(config: PipelineConfig) -> None:
    _local_builder(config).warm()
    from seamline.pipeline.entry.warm import warm

    warm()


def _run(task: Task, parent: Parent) -> Report:
    from seamline.pipeline.run import run

    if task.options.kind == "plan":
        # The process ends with its task, and a plan makes little garbage.
        gc.disable()
    return run(
        task,
        _local_builder(task.config),
        builder=parent.builder,
        cache=parent.cache,
        gpus=parent.gpus,
        on_progress=parent.report,
        on_digest=parent.tell_digest,
    )


def _maker(task: Task, parent: Parent) -> CandidateMaker:
    from seamline.pipeline.entry.candidates import CandidateMaker

    if not _makers:
        _makers.append(CandidateMaker(task, _local_builder(task.config), parent))
    return _makers[0]


def _list_candidates(
    task: Task, parent: Parent
) -> Annotated[list[str], Field(min_length=1, max_length=MOST_CANDIDATES)]:
    return list(_maker(task, parent).precisions)


def _make_candidate(task: Task, parent: Parent, number: int) -> MadeCandidate:
    return _maker(task, parent).make(number)


def _inspect_model(path: Path, workspace: Path, config: PipelineConfig) -> Inspection:
    with starting_up():
        from seamline.graph.describe import inspect

    return inspect(path, workspace, config)


def _inspect_dataset(path: Path, config: PipelineConfig) -> DatasetDescription:
    from seamline.graph.samples import describe_samples

    return describe_samples(path, config)
