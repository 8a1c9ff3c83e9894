"""Workloads as requests to the targets' GPUs: many in one request, and all the targets at once."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from seamline.errors import ExecutionError
from seamline.isolation import in_background
from seamline.pipeline.execution.work import Item, Work
from seamline.pipeline.task import Gpus
from seamline.pipeline.tensor_files import read_tensors, write_tensors
from seamline.runtime.program import Program
from seamline.schema.device import Measurement
from seamline.schema.execution import GpuRequest

Target: TypeAlias = str | None
Outputs: TypeAlias = list[dict[str, Any] | None]
"""For each case the outputs that are tensors. None outside a profile, where ONNX would prove nothing."""

# A request has one time limit, and keeps other jobs from its GPU.
_MOST_IN_A_REQUEST = 32


@dataclass(frozen=True)
class Workload:
    programs: Mapping[Target, Program]
    cases: Sequence[Mapping[str, Any]]
    baseline: Program | None = None
    """To time the programs against, in ONNX Runtime."""


@dataclass(frozen=True)
class _Sent:
    item: Item
    inputs: Sequence[Path]
    result: Path


class GpuCalls:
    """A failure of a program, a crash included, takes the place of its result."""

    def __init__(self, gpus: Gpus, folder: Path) -> None:
        self._gpus, self._folder = gpus, folder
        self.warnings: list[str] = []
        """What TensorRT has logged while it executed engines."""

    def execute(self, workloads: Sequence[Workload]) -> Iterator[dict[Target, Outputs | ExecutionError]]:
        """Each workload's outputs stay on disk until they are drawn."""
        for results in self._results(workloads):
            self.warnings += [w for r in results.values() if isinstance(r, dict) for w in r["warnings"]]
            yield {target: r["outputs"] if isinstance(r, dict) else r for target, r in results.items()}

    def measure(self, workloads: Sequence[Workload]) -> Iterator[dict[Target, Measurement | ExecutionError]]:
        for results in self._results(workloads):
            yield {t: Measurement(**r, target=t) if isinstance(r, dict) else r for t, r in results.items()}

    def _results(
        self, workloads: Sequence[Workload]
    ) -> Iterator[dict[Target, dict[str, Any] | ExecutionError]]:
        for start in range(0, len(workloads), _MOST_IN_A_REQUEST):
            with tempfile.TemporaryDirectory(dir=self._folder) as folder:
                batch = workloads[start : start + _MOST_IN_A_REQUEST]
                sent = [_written(each, Path(folder), number) for number, each in enumerate(batch)]
                calls = {
                    target: in_background(
                        self._run, target, [each[target] for each in sent if target in each]
                    )
                    for target in dict.fromkeys(target for each in sent for target in each)
                }
                wait(calls.values())
                errors = {path: error for call in calls.values() for path, error in call.result().items()}
                for each in sent:
                    yield {t: errors.get(one.result) or read_tensors(one.result) for t, one in each.items()}

    def _run(self, target: Target, pending: Sequence[_Sent]) -> dict[Path, ExecutionError]:
        """An item is at fault only if it fails alone: those before it may have harmed the process."""
        errors, alone = {}, False
        while pending:
            batch = pending[:1] if alone else pending
            request = GpuRequest(
                target=target,
                inputs={path.name: path for each in batch for path in each.inputs},
                outputs={each.result.name: each.result for each in batch},
                work=Work(items=tuple(each.item for each in batch)).model_dump(mode="json"),
            )
            if (error := self._gpus.call(request).error) is None:
                pending, alone = pending[len(batch) :], False
            elif len(batch) == 1:
                errors[batch[0].result] = ExecutionError(error)
                pending, alone = pending[1:], False
            else:
                pending, alone = [each for each in pending if not each.result.exists()], True
        return errors


def _written(workload: Workload, folder: Path, number: int) -> dict[Target, _Sent]:
    """All the targets share one file of cases."""
    names = [tensor.name for tensor in next(iter(workload.programs.values())).inputs]
    needed = [{name: case[name] for name in names if name in case} for case in workload.cases]
    write_tensors(cases := folder / f"cases-{number}", {"cases": needed})
    baseline, sent = workload.baseline, {}
    for target, program in workload.programs.items():
        result = folder / f"result-{number}-{target or 'any'}"
        item = Item(
            program=_bare(program),
            baseline=baseline and _bare(baseline),
            cases=cases.name,
            result=result.name,
        )
        inputs = [cases, *program.files.values(), *(baseline.files.values() if baseline else ())]
        sent[target] = _Sent(item, inputs, result)
    return sent


def _bare(program: Program) -> Program:
    return program.model_copy(update={"files": {key: Path(path.name) for key, path in program.files.items()}})
