"""Prove Seamline on this machine's GPU: run the GPU tests, then build, verify and time three models.

Exit status: 0 all is correct, 1 a test or a model failed, 2 there is no GPU or no PyTorch for it.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from seamline import optimize
from seamline.errors import SeamlineError
from seamline.nvidia.cuda import Gpu
from seamline.nvidia.device import find_device
from seamline.nvidia.editions import EDITIONS, RTX, STANDARD
from seamline.nvidia.library import load_library
from seamline.runtime import load
from seamline.runtime.loading import open_program
from seamline.runtime.program import has_engine
from seamline.runtime.timing import summarise, time_calls
from seamline.schema.options import Options
from seamline.schema.report import Report

MODELS = ("resnet50", "bert", "cut")
# The largest difference from PyTorch in FP32, relative to the largest output.
TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}
FIGURES = ("Engines", "Error", "Seamline", "Bare engine", "Eager", "Compiled")
COLUMNS = ("Model", "Precision", *FIGURES, "2x eager", "As fast as compiled", "Within 5% of bare")
SECONDS = 1.0


def p50(call: Callable[[], object]) -> float:
    return summarise(time_calls(call, SECONDS)).p50_ms


def export(name: str, folder: Path) -> None:
    import torch
    from gpu_models import make

    model, example = make(name)
    path = folder / f"{name}.onnx"
    torch.onnx.export(
        model, (example,), path, input_names=["x"], output_names=["y"], external_data=False, verbose=False
    )
    np.savez(path.with_suffix(".npz"), x=example.numpy())
    np.save(path.with_suffix(".npy"), model(example).numpy())


def time_pytorch(name: str, precision: str, device: str) -> tuple[float, float]:
    """Eager and compiled, from a host array to a host array like Seamline, and without TF32 like it."""
    import torch
    from gpu_models import make

    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.compiler.reset()
    model, example = make(name)
    dtype = torch.float16 if precision == "fp16" and device == "cuda" else torch.float32
    model.to(device, dtype)
    target = (device, dtype) if example.is_floating_point() else (device,)
    # This mode replays CUDA graphs, as Seamline does.
    compiled = (
        torch.compile(model, mode="reduce-overhead")
        if device == "cuda"
        else torch.compile(model, backend="eager")
    )
    with torch.inference_mode():
        eager_ms, compiled_ms = (
            p50(lambda f=f: f(example.to(*target)).float().cpu()) for f in (model, compiled)
        )
    return eager_ms, compiled_ms


def time_bare(bundle: Path, x: Any, y: Any) -> float | None:
    """A model of one static engine, with nothing around it but the two copies."""
    with open_program(bundle) as (_, program), contextlib.closing(Gpu()) as gpu:
        partition, *others = program.partitions
        if others or not has_engine(partition):
            return None
        library = load_library(partition.executor)
        runtime = library.trt.Runtime(library.logger)
        engine = runtime.deserialize_cuda_engine(program.files[partition.engine].read_bytes())
        context, result = engine.create_execution_context(), np.empty_like(y)
        if -1 in (*engine.get_tensor_shape("x"), *engine.get_tensor_shape("y")):
            return None
        source, target = gpu.allocate(x.nbytes), gpu.allocate(y.nbytes)
        context.set_tensor_address("x", source)
        context.set_tensor_address("y", target)
        gpu.upload(source, x)

        def enqueue() -> bool:
            return context.execute_async_v3(gpu.stream)

        def call() -> None:
            gpu.upload(source, x)
            gpu.replay(graph) if graph else enqueue()
            gpu.download(result, target)

        graph = None
        p50(call)
        graph = gpu.capture(enqueue)
        milliseconds = p50(call)
        gpu.free(source)
        gpu.free(target)
        return milliseconds


def compile_model(model: Path, options: Options) -> tuple[Report, Path]:
    output = model.with_name(f"{model.stem}-{options.precision}")
    options = options.model_copy(update={"cache": False})
    return optimize(model, output, options, samples=model.with_suffix(".npz")), output / "bundle.zip"


def time_seamline(
    model: Path, bundle: Path, precision: str, on_gpu: bool
) -> tuple[float, float, float | None]:
    """The error against PyTorch, the runtime's time, and the bare engine's."""
    x, expected = np.load(model.with_suffix(".npz"))["x"], np.load(model.with_suffix(".npy"))
    with load(bundle, device="gpu" if on_gpu else "cpu", strict=True) as session:
        milliseconds = p50(lambda: session.run({"x": x}))
        # After the timing, so that it is a replayed graph that is checked.
        y = session.run({"x": x})["y"]
    error = np.abs(y - expected).max() / np.abs(expected).max() if y.shape == expected.shape else np.inf
    if not error <= TOLERANCES[precision]:
        raise SeamlineError(f"It differs from PyTorch by {error:.2g}, and may by {TOLERANCES[precision]}.")
    return float(error), milliseconds, time_bare(bundle, x, y) if on_gpu else None


def row(
    engines: int, error: float, ours: float, bare: float | None, eager: float, compiled: float
) -> Iterator[str]:
    yield from (str(engines), f"{error:.1e}")
    yield from ("-" if figure is None else f"{figure:.3f} ms" for figure in (ours, bare, eager, compiled))
    for met in (eager >= 2 * ours, ours <= compiled, None if bare is None else ours <= 1.05 * bare):
        yield {True: "yes", False: "NO", None: "-"}[met]


def check_models(names: list[str], settings: dict[str, Any], on_gpu: bool, folder: Path) -> bool:
    cases = [(name, precision) for name in names for precision in TOLERANCES]
    device = "cuda" if on_gpu else "cpu"
    # PyTorch gets processes of its own, so that its CUDA libraries never meet TensorRT's.
    with ProcessPoolExecutor(3 if on_gpu else 1, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(export, names, [folder] * len(names)))
        # Compiling is slow and mostly the CPU's work, so all of it fills PyTorch's cache at once.
        if on_gpu:
            list(pool.map(time_pytorch, *zip(*cases, strict=True), [device] * len(cases)))
        print(f"\n| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}", flush=True)
        correct = True
        for name, precision in cases:
            model = folder / f"{name}.onnx"
            try:
                report, bundle = compile_model(model, Options(**settings, precision=precision))
                timings = time_seamline(model, bundle, precision, on_gpu)
                cells = list(
                    row(
                        report.summary.engines,
                        *timings,
                        *pool.submit(time_pytorch, name, precision, device).result(),
                    )
                )
            except SeamlineError as error:
                correct, cells = False, [f"FAILED: {error.detail}"]
            print(f"| {' | '.join([name, precision, *cells])} |", flush=True)
    return correct


def pytorch_sees_gpu() -> bool:
    script = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=EDITIONS, help="default: tensorrt if it is installed")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--rehearse", action="store_true", help="go through the steps on a CPU; proves no engine"
    )
    arguments = parser.parse_args()
    start, device = time.monotonic(), None if arguments.rehearse else find_device()
    if device is None and not arguments.rehearse:
        print("There is no NVIDIA GPU here, so nothing was checked. See nvidia-smi and CUDA_VISIBLE_DEVICES.")
        return 2
    if importlib.util.find_spec("torch") is None or (device and not pytorch_sees_gpu()):
        print("The check compares with PyTorch. Install a build of it for this GPU: pip install torch")
        return 2

    edition = EDITIONS.get(arguments.backend) or (STANDARD if device and STANDARD.version() else RTX)
    settings: dict[str, Any] = {"backend": edition.name, "gates": {"verification_passed": True}}
    passed = True
    if device:
        library = f"{edition.title} {edition.version()}"
        print(f"{device.name} ({device.capability}), CUDA driver {device.driver}, {library}", flush=True)
        settings["targets"] = [device.capability]
        settings["gates"]["engines_executed"] = True
        tests = subprocess.run(
            [sys.executable, "-m", "pytest", "-q", "-m", "gpu"], cwd=Path(__file__).parents[1], check=False
        )
        passed = tests.returncode == 0
    else:
        print("A rehearsal on the CPU: engines are built and not run, and the times mean nothing.")
    with tempfile.TemporaryDirectory() as folder:
        passed &= check_models(arguments.models, settings, device is not None, Path(folder))
    print(
        f"\n{'Passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s. Times are p50 at batch 1."
    )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
