"""Programs and tensors as requests to a GPU, and what comes back."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from seamline.errors import ExecutionError
from seamline.pipeline.execution.work import Execution, Timing, tensor_outputs
from seamline.pipeline.task import Gpus
from seamline.pipeline.tensor_files import read_tensors, write_tensors
from seamline.runtime.feeds import conform
from seamline.runtime.program import Program
from seamline.schema.device import Measurement
from seamline.schema.execution import GpuRequest, GpuResult

Feeds = Mapping[str, Any]

_TIMING_SECONDS = 0.5


class GpuCalls:
    """Any failure of an execution, a crash included, is an `ExecutionError`."""

    def __init__(self, gpus: Gpus, target: str | None, folder: Path) -> None:
        self._gpus, self._target, self._folder = gpus, target, folder
        self.warnings: list[str] = []

    def execute(self, program: Program, cases: Sequence[Feeds]) -> list[dict[str, Any] | None]:
        """The outputs that are tensors; None for a case outside a profile, whose ONNX would prove nothing."""
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            feeds = [_written(Path(folder) / f"feeds-{n}", program, case) for n, case in enumerate(cases)]
            paths = [Path(folder) / f"results-{number}" for number in range(len(cases))]
            pairs = tuple((given.name, made.name) for given, made in zip(feeds, paths, strict=True))
            work = Execution(program=_bare(program), cases=pairs)
            self.warnings += self._call(work, [*program.files.values(), *feeds], paths).warnings
            tensors = tensor_outputs(program)
            return [conform(tensors, read_tensors(path)) if path.exists() else None for path in paths]

    def measure(self, program: Program, baseline: Program, feeds: Feeds) -> Measurement:
        """Time `program` with its engines, and `baseline` in ONNX Runtime."""
        with tempfile.TemporaryDirectory(dir=self._folder) as folder:
            path = _written(Path(folder) / "feeds", program, feeds)
            work = Timing(
                program=_bare(program), baseline=_bare(baseline), feeds=path.name, seconds=_TIMING_SECONDS
            )
            result = self._call(work, [*program.files.values(), *baseline.files.values(), path], [])
        assert result.measurement is not None
        return result.measurement

    def _call(self, work: Execution | Timing, inputs: Sequence[Path], outputs: Sequence[Path]) -> GpuResult:
        request = GpuRequest(
            target=self._target,
            inputs={path.name: path for path in inputs},
            outputs={path.name: path for path in outputs},
            work=work.model_dump(mode="json"),
        )
        if (result := self._gpus.call(request)).error is not None:
            raise ExecutionError(result.error)
        return result


def _written(path: Path, program: Program, feeds: Feeds) -> Path:
    write_tensors(
        path, {tensor.name: feeds[tensor.name] for tensor in program.inputs if tensor.name in feeds}
    )
    return path


def _bare(program: Program) -> Program:
    return program.model_copy(update={"files": {key: Path(path.name) for key, path in program.files.items()}})
