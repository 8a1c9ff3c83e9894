"""A step of a job: a build, or an execution on a GPU. This is the side of the worker that does it."""

from __future__ import annotations

import logging
import threading
from collections.abc import Mapping
from pathlib import Path

from pydantic import JsonValue

from seamline.errors import DiskFullError, JobCancelledError, SeamlineError, WorkerLostError, is_disk_full
from seamline.jobs.context import WorkerContext
from seamline.schema.base import Frozen
from seamline.schema.build import BuildRequest, BuildResult
from seamline.schema.execution import GpuResult
from seamline.schema.report import Failure

logger = logging.getLogger(__name__)

_TIMING_CACHE = "timing_cache.seamline"


class Outcome(Frozen):
    worker_id: str
    build: BuildResult = BuildResult()
    execution: GpuResult = GpuResult()
    outputs: dict[str, str] = {}
    failure: Failure | None = None
    """Set for a fault that is not the partition's, like a full disk."""


class Order(Frozen):
    project: str
    job_id: str
    build: BuildRequest | None = None
    """Its paths are bare names."""
    execution: dict[str, JsonValue] = {}
    inputs: dict[str, str] = {}
    """Blobs, by the names that they have in the step's folder."""
    outputs: tuple[str, ...] = ()
    outcome: Outcome | None = None
    """Set where the job's own worker has done the step, so that DBOS only keeps the outcome."""


def moved(request: BuildRequest, folder: Path) -> BuildRequest:
    """The request with its files in another folder. The weights keep their name, which the graph holds."""
    names = {
        field: f"{field}.seamline" for field in ("onnx", "engine", "timing_cache") if getattr(request, field)
    }
    if request.weights is not None:
        names["weights"] = request.weights.name
    return request.model_copy(update={field: folder / name for field, name in names.items()})


def run_step(context: WorkerContext, order: Order, losses: int, cancel: threading.Event) -> Outcome:
    if order.outcome is not None:
        return order.outcome
    outcome = Outcome(worker_id=context.worker.id)
    if losses >= context.store.settings.max_attempts:
        lost = (
            f"{losses} workers were lost while they {'built it' if order.build else 'executed its engines'}."
        )
        failure = None if order.build else Failure.of(WorkerLostError(lost))
        return outcome.model_copy(
            update={"build": BuildResult(fault="crash", error=lost), "failure": failure}
        )
    try:
        folder, present = context.workspace.step_folder(order.job_id)
        for name in {*order.outputs, *(n for n, sha256 in order.inputs.items() if present.get(n) != sha256)}:
            present.pop(name, None)
            (folder / name).unlink(missing_ok=True)
            if name in order.inputs:
                fetch = context.store.blobs.fetch
                context.retrying(cancel)(fetch, order.project, order.inputs[name], folder / name)
                present[name] = order.inputs[name]
        made: dict[str, object] = (
            {"build": context.compilers.build(order.project, moved(order.build, folder), cancel)}
            if order.build
            else {"execution": context.compilers.execute(order.project, order.execution, folder, cancel)}
        )
        outputs = store_outputs(context, order, {name: folder / name for name in order.outputs}, cancel)
        return outcome.model_copy(update=made | {"outputs": outputs})
    except JobCancelledError:
        raise
    except Exception as error:
        return outcome.model_copy(update={"failure": failure_of(error)})


def store_outputs(
    context: WorkerContext, order: Order, files: Mapping[str, Path], cancel: threading.Event
) -> dict[str, str]:
    put, retrying = context.store.blobs.put, context.retrying(cancel)
    return {
        name: retrying(put, order.project, path, job_id=order.job_id, final=name != _TIMING_CACHE).sha256
        for name, path in files.items()
        if path.is_file() and not path.is_symlink()
    }


def failure_of(error: Exception) -> Failure:
    if is_disk_full(error):
        error = DiskFullError("The worker's disk is full. Free some space and submit again.")
    if isinstance(error, SeamlineError):
        return Failure.of(error)
    logger.error("A worker hit an internal error.", exc_info=error)
    detail = f"The worker hit an internal error ({type(error).__name__}). Its log has the details."
    return Failure(code=SeamlineError.code, detail=detail)
