"""This machine's GPU, used in a child: after a GPU fault, a process cannot use CUDA again.

Importing this module loads no NumPy, ONNX or TensorRT library.
"""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from pydantic import JsonValue

from seamline.errors import BackendUnavailableError, ChildError, ExecutionError, OutOfProfileError
from seamline.isolation import Child
from seamline.schema.config import PipelineConfig
from seamline.schema.execution import GpuRequest, GpuResult


def run_on_gpu(
    child: Child,
    work: Mapping[str, JsonValue],
    folder: Path,
    config: PipelineConfig,
    cancel: threading.Event | None = None,
) -> GpuResult:
    """Do a `GpuRequest`'s work, with its inputs in `folder`, and write its outputs there.

    The inputs may be hard links, since only TensorRT and ONNX Runtime open them (`onnx.load` refuses
    links of either kind). They must not be symbolic links: ONNX Runtime refuses weights that lead out of
    the folder in which the model really lies. No input is written to.
    A failed execution, a crash included, is the result's `error`, and closes the child.
    Cancellation and a full disk raise.
    """
    try:
        return child.call(_perform, work, folder, config, seconds=config.build_seconds, cancel=cancel)
    except (ExecutionError, ChildError, OutOfProfileError, BackendUnavailableError) as error:
        child.close()
        return GpuResult(error=error.detail)


class LocalGpu:
    """The `Gpus` of a job that has only its own machine's."""

    def __init__(self, config: PipelineConfig, workspace: Path) -> None:
        self._config, self._workspace = config, workspace
        self._child = Child("The GPU's process", config.memory_bytes)
        self._turn = threading.Lock()

    def close(self) -> None:
        self._child.close()

    def call(self, request: GpuRequest) -> GpuResult:
        with self._turn, tempfile.TemporaryDirectory(dir=self._workspace) as made:
            return call_in_folder(request, Path(made), partial(run_on_gpu, self._child, config=self._config))


def call_in_folder(
    request: GpuRequest, folder: Path, run: Callable[[Mapping[str, JsonValue], Path], GpuResult]
) -> GpuResult:
    """For a GPU on the machine that has the request's files. `folder` is empty."""
    for name, path in request.inputs.items():
        (folder / name).hardlink_to(path)
    result = run(request.work, folder)
    for name, path in request.outputs.items():
        if (folder / name).exists():
            (folder / name).replace(path)
    return result


# The rest runs in the child.


def _perform(work: Mapping[str, JsonValue], folder: Path, config: PipelineConfig) -> GpuResult:
    from seamline.pipeline.execution.work import perform

    return perform(work, folder, config)
