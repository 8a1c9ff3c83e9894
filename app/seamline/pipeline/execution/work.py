"""What the GPU's process does. All that it reads and writes lies in one folder."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping, Sequence
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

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

_TIMING_SECONDS = 0.5
_NAMES = TypeAdapter(dict[str, FileName])


class Item(Frozen):
    """A program to execute on each case or, given a baseline, to time on the first."""

    program: Program
    baseline: Program | None
    cases: FileName
    result: FileName
    """It appears once the item is done, so a request that fails shows how far it got."""


class Work(Frozen):
    items: tuple[Item, ...]


def perform(work: Mapping[str, JsonValue], folder: Path, config: PipelineConfig) -> GpuResult:
    if (device := find_device()) is None:
        raise BackendUnavailableError("Engines run only on a GPU, and this process finds none.")
    for item in Work.model_validate(work).items:
        program, cases = _placed(item.program, folder, config), read_tensors(folder / item.cases)["cases"]
        if item.baseline is None:
            result = _execute(program, cases)
        else:
            baseline = _placed(item.baseline, folder, config)
            result = compare(program, baseline, cases[0], _TIMING_SECONDS, device).model_dump()
        write_tensors(partial := folder / f"{item.result}.part", result)
        partial.replace(folder / item.result)
    return GpuResult()


def _execute(program: Program, cases: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    names = [tensor.name for tensor in program.outputs if numpy_dtype(tensor.dtype) is not None]
    outputs: list[dict[str, Any] | None] = []
    with contextlib.ExitStack() as stack:
        logger.addHandler(log := BufferingHandler(sys.maxsize))
        stack.callback(logger.removeHandler, log)
        session = stack.enter_context(Session(program, gpu_index=0, strict=True))
        for feeds in cases:
            try:
                found = session.run(feeds)
                outputs.append({name: found[name] for name in names})
            except OutOfProfileError:
                outputs.append(None)
    return {"outputs": outputs, "warnings": [record.getMessage() for record in log.buffer]}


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
