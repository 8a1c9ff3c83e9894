"""Starts the service, sends it a model that TensorRT refuses whole, prints the report, and stops."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

SEAMLINE = [sys.executable, "-m", "seamline"]
START_SECONDS = 120

# Convolutions score each cell of an image, and a perceptron describes the cells that score well.
# How many those are depends on the image, and TensorRT has no NonZero to find them with.
KEYPOINTS = """
<ir_version: 9, opset_import: ["": 18]>
keypoints (float[batch, 3, 128, 128] images) => (float[found, 128] descriptors)
<int64[2] by_cell = {-1, 64}, int64[1] flat = {-1}, float zero = {0}>
{
    [conv1] c1 = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (images, k1)
    [relu1] r1 = Relu (c1)
    [conv2] c2 = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (r1, k2)
    [relu2] r2 = Relu (c2)
    [conv3] features = Conv <pads = [1, 1, 1, 1]> (r2, k3)
    [score] scores = Conv (features, k4)
    [channels_last] cells = Transpose <perm = [0, 2, 3, 1]> (features)
    [list_cells] rows = Reshape (cells, by_cell)
    [list_scores] row_scores = Reshape (scores, flat)
    [threshold] good = Greater (row_scores, zero)
    [find] places = NonZero (good)
    [list_places] indices = Reshape (places, flat)
    [pick] picked = Gather (rows, indices)
    [dense1] d1 = MatMul (picked, w1)
    [relu3] r3 = Relu (d1)
    [dense2] d2 = MatMul (r3, w2)
    [squash] descriptors = Tanh (d2)
}
"""
KERNELS = {"k1": (32, 3, 3, 3), "k2": (64, 32, 3, 3), "k3": (64, 64, 3, 3), "k4": (1, 64, 1, 1)}
MATRICES = {"w1": (64, 256), "w2": (256, 128)}


def make_model() -> onnx.ModelProto:
    model, random = onnx.parser.parse_model(KEYPOINTS), np.random.default_rng(0)
    for name, shape in (KERNELS | MATRICES).items():
        fan_in = shape[0] if name in MATRICES else np.prod(shape[1:])
        weights = random.normal(scale=fan_in**-0.5, size=shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


@contextlib.contextmanager
def service(folder: Path, environment: dict[str, str]) -> Iterator[str]:
    """`seamline serve` on a free port. Yields its address."""
    log = folder / "service.log"
    command = [*SEAMLINE, "serve", "--port", "0", "--data-dir", str(folder / "data")]
    with (
        log.open("wb") as file,
        subprocess.Popen(command, env=environment, stdout=file, stderr=file) as process,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (said := [line for line in log.read_text().split("\n")[:-1] if '"url"' in line]):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The service did not start:\n{log.read_text()}")
                time.sleep(0.1)
            yield json.loads(said[0])["url"]
        finally:
            process.terminate()


def main(folder: Path) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    model = folder / "keypoints.onnx"
    onnx.save(make_model(), model)
    print(f"Wrote {model}: convolutions, then a NonZero that TensorRT refuses, then matrix products.")
    print("Starting the service.", flush=True)
    # The user's own settings could point at a real database.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SEAMLINE_")}
    with tempfile.TemporaryDirectory() as scratch, service(Path(scratch), environment) as url:
        arguments = [
            "optimize",
            str(model),
            "--dim",
            "batch=1:2:4",
            "--server",
            url,
            "-o",
            str(folder / "artifacts"),
        ]
        print(f"\n$ seamline {shlex.join(arguments)}", flush=True)
        return subprocess.run([*SEAMLINE, *arguments], env=environment, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else "out/demo")))
