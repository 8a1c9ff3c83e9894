"""Executing and timing engines. Call it in a child: after a GPU fault, a process cannot use CUDA again."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from seamline.errors import BackendUnavailableError
from seamline.runtime.device import find_device
from seamline.runtime.feeds import read_arrays, write_arrays
from seamline.runtime.program import Program
from seamline.runtime.session import Session
from seamline.runtime.timing import compare
from seamline.schema.device import Device, Measurement

# Two timings of the same work differ by about this much.
_NOISE = 0.05


def execute(program: Program, cases: Sequence[tuple[Path, Path]]) -> None:
    """For each case, run the engines on the first .npz file and write the outputs to the second.

    A case outside an engine's profiles raises `OutOfProfileError`: its ONNX would prove nothing.
    """
    _device()
    with Session(program, on_gpu=True, strict=True) as session:
        for feeds, outputs in cases:
            write_arrays(outputs, session.run(read_arrays(feeds)))


def measure(program: Program, baseline: Program, feeds: Path, seconds: float) -> Measurement:
    """Time `program` with its engines, and `baseline` in ONNX Runtime, for `seconds` each."""
    return compare(program, baseline, read_arrays(feeds), seconds, _device())


def is_slower(measurement: Measurement) -> bool:
    """Whether a partition should be handed back to ONNX Runtime."""
    return measurement.speedup < 1 - _NOISE


def _device() -> Device:
    device = find_device()
    if device is None:
        raise BackendUnavailableError("Engines run only on a GPU, and this process finds none.")
    return device
