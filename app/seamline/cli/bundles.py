"""`seamline run` and `seamline bench`."""

from __future__ import annotations

import enum
import json
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from seamline.cli import streams
from seamline.errors import InputError

_FATAL_ONLY = 4


class Where(enum.StrEnum):
    AUTO = "auto"
    GPU = "gpu"
    CPU = "cpu"


Bundle = Annotated[
    Path, typer.Argument(metavar="BUNDLE", help="A bundle.zip, or the folder that holds or held it.")
]
Inputs = Annotated[
    Path | None, typer.Option("--inputs", "--samples", "-i", metavar="FILE.npz", help="An array per input.")
]
Device = Annotated[
    Where,
    typer.Option(case_sensitive=False, help="'gpu' insists on the engines; 'cpu' uses only ONNX Runtime."),
]


def register(app: typer.Typer) -> None:
    app.command()(run)
    app.command()(bench)


def run(
    bundle: Bundle,
    inputs: Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE.npz", help="Where to save the outputs.")
    ] = None,
    device: Device = Where.AUTO,
    strict: Annotated[
        bool, typer.Option("--strict", help="Fail on a call outside an engine's profile.")
    ] = False,
) -> None:
    """Run a bundle once, and list its outputs."""
    from seamline.cli.terminal import show, show_table
    from seamline.runtime import load
    from seamline.runtime.feeds import read_arrays, write_arrays

    read = (bundle, bundle / "bundle.zip", inputs)
    if output and output.exists() and any(path and path.exists() and output.samefile(path) for path in read):
        raise InputError(f"--output would overwrite {output}, which this command reads. Choose another file.")
    feeds = read_arrays(inputs) if inputs else {}
    with load(bundle, device=device.value, strict=strict, **_prepare()) as session:
        if inputs is None and session.inputs:
            names = ", ".join(tensor.name for tensor in session.inputs)
            raise InputError(f"Give --inputs FILE.npz, with an array for each of: {names}.")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = session.run(feeds)
    for warning in caught:
        streams.err(f"warning: {warning.message}")
    show_table(("Output", "Type", "Shape"), [(name, *_describe(value)) for name, value in results.items()])
    if output:
        try:
            output.parent.mkdir(parents=True, exist_ok=True)
            write_arrays(output, results)
        except OSError as error:
            raise InputError(f"The outputs cannot be saved as {output}: {error.strerror}.") from None
        show(f"Saved as {output}.")


def bench(
    bundle: Bundle,
    inputs: Inputs = None,
    seconds: Annotated[
        float, typer.Option(min=0, max=3600, help="How long to time each way of running.")
    ] = 3.0,
    device: Device = Where.AUTO,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time a bundle. Without --inputs, it runs on generated inputs at the opt shapes."""
    from seamline.cli.terminal import show_table
    from seamline.report.wording import size
    from seamline.runtime.feeds import read_arrays
    from seamline.runtime.loading import open_program, uses_gpu
    from seamline.runtime.program import has_engine
    from seamline.runtime.timing import time_program
    from seamline.runtime.usual import usual_feeds

    with open_program(bundle, **_prepare()) as (manifest, program):
        on_gpu = uses_gpu(manifest, device.value)
        feeds = read_arrays(inputs) if inputs else usual_feeds(manifest)
        ways = (True, False) if on_gpu and any(map(has_engine, program.partitions)) else (False,)
        timings = [time_program(program, feeds, seconds, on_gpu=on_gpu, engines=way) for way in ways]
    if as_json:
        rows = [
            {"executors": executors, **latency.model_dump(exclude_none=True)}
            for latency, executors in timings
        ]
        streams.out_json(json.dumps({"engines_executed": ways[0], "timings": rows}, indent=2))
        return
    show_table(
        ("Run by", "p50", "p99", "Runs a second", "Device memory"),
        [
            (
                ", ".join(dict.fromkeys(executors.values())) or "-",
                f"{latency.p50_ms:.3f} ms",
                f"{latency.p99_ms:.3f} ms",
                f"{latency.runs_per_second:,.1f}",
                "-" if latency.device_memory_bytes is None else size(latency.device_memory_bytes),
            )
            for latency, executors in timings
        ],
    )


def _prepare() -> dict[str, Any]:
    """Returns the libraries to load."""
    import onnxruntime

    from seamline.schema.settings import PipelineSettings

    # Here ONNX Runtime runs in this process, and its own log would write a model's names as they are.
    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    return PipelineSettings.read().model_dump(include={"custom_op_libraries", "tensorrt_plugins"})


def _describe(value: Any) -> tuple[str, str]:
    if value is None:
        return "absent", "-"
    if isinstance(value, list | dict):
        return "sequence" if isinstance(value, list) else "map", f"{len(value)} items"
    return "string" if value.dtype.kind == "O" else str(value.dtype), str(list(value.shape))
