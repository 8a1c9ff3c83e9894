"""What the GPU's process does. All that it reads and writes lies in one folder."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Literal

from pydantic import JsonValue, TypeAdapter

from seamline.errors import BackendUnavailableError, OutOfProfileError
from seamline.nvidia.device import find_device
from seamline.pipeline.tensor_files import read_tensors, write_tensors
from seamline.runtime.engine import logger
from seamline.runtime.feeds import numpy_dtype
from seamline.runtime.program import Program
from seamline.runtime.session import Session
from seamline.runtime.timing import compare
from seamline.schema.base import Frozen
from seamline.schema.config import PipelineConfig
from seamline.schema.execution import FileName, GpuResult
from seamline.schema.tensor import Tensor

_NAMES = TypeAdapter(dict[str, FileName])


class Execution(Frozen):
    kind: Literal["execution"] = "execution"
    program: Program
    cases: tuple[tuple[FileName, FileName], ...]
    """The file of each case's feeds, and the one for its outputs."""


class Timing(Frozen):
    kind: Literal["timing"] = "timing"
    program: Program
    baseline: Program
    feeds: FileName
    seconds: float


def perform(work: Mapping[str, JsonValue], folder: Path, config: PipelineConfig) -> GpuResult:
    if (device := find_device()) is None:
        raise BackendUnavailableError("Engines run only on a GPU, and this process finds none.")
    if work["kind"] == "execution":
        return _execute(Execution.model_validate(work), folder, config)
    timing = Timing.model_validate(work)
    program, baseline = (_placed(each, folder, config) for each in (timing.program, timing.baseline))
    feeds = read_tensors(folder / timing.feeds)
    return GpuResult(measurement=compare(program, baseline, feeds, timing.seconds, device))


def tensor_outputs(program: Program) -> list[Tensor]:
    # Without shapes, since a wrong one is for the comparison to find.
    arrays = {tensor.name: tensor for tensor in program.outputs if numpy_dtype(tensor.dtype) is not None}
    return [tensor.model_copy(update={"shape": None}) for tensor in arrays.values()]


def _execute(work: Execution, folder: Path, config: PipelineConfig) -> GpuResult:
    names = [tensor.name for tensor in tensor_outputs(work.program)]
    with contextlib.ExitStack() as stack:
        logger.addHandler(log := BufferingHandler(sys.maxsize))
        stack.callback(logger.removeHandler, log)
        session = stack.enter_context(
            Session(_placed(work.program, folder, config), gpu_index=0, strict=True)
        )
        for feeds, results in work.cases:
            with contextlib.suppress(OutOfProfileError):
                outputs = session.run(read_tensors(folder / feeds))
                write_tensors(folder / results, {name: outputs[name] for name in names})
    return GpuResult(warnings=tuple(record.getMessage() for record in log.buffer))


def _placed(program: Program, folder: Path, config: PipelineConfig) -> Program:
    """With this machine's paths. Which libraries are loaded is not for the sender to say."""
    names = _NAMES.validate_python({key: str(name) for key, name in program.files.items()})
    return program.model_copy(
        update={
            "files": {key: folder / name for key, name in names.items()},
            "custom_op_libraries": config.custom_op_libraries,
            "tensorrt_plugins": config.tensorrt_plugins,
        }
    )
