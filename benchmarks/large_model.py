"""A model of over 2 GB: the memory that planning it takes, and whether it is packaged correctly.

python -m benchmarks.large_model --layers 36

Linux only. It needs free disk space of about six times the weights.
"""

import argparse
import json
import sys
import tempfile
import threading
import time
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import psutil

import seamline
from seamline.isolation.memory import anonymous_bytes

WIDTH = 4096
MB = 10**6
OPTIONS = {
    "backend": "op-list",
    "backend_options": {"ops": ["MatMul", "Tanh"]},
    "min_partition_size": 1,
    "cache": False,
}
X = np.random.default_rng(0).standard_normal((1, WIDTH), np.float32)


def write_model(folder, layers):
    """Dense layers with a Sin in the middle. Returns the output for X, computed by NumPy."""
    steps = (
        f"m{n} = MatMul(t{n}, w{n})  t{n + 1} = {'Sin' if n == layers // 2 else 'Tanh'}(m{n})"
        for n in range(layers)
    )
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 20]>
        main (float[1, {WIDTH}] t0) => (float[1, {WIDTH}] t{layers}) {{ {" ".join(steps)} }}"""
    )
    result = X
    with (folder / "weights.bin").open("wb") as file:
        for n in range(layers):
            weight = (np.random.default_rng(n).random((WIDTH, WIDTH), np.float32) - 0.5) * (12 / WIDTH) ** 0.5
            tensor = model.graph.initializer.add(
                name=f"w{n}", data_type=onnx.TensorProto.FLOAT, dims=weight.shape
            )
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {
                "location": "weights.bin",
                "offset": file.tell(),
                "length": weight.nbytes,
            }.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(weight.data)
            result = (np.sin if n == layers // 2 else np.tanh)(result @ weight)
    onnx.save(model, folder / "model.onnx")
    return result


def measured(label, call):
    peak, done = 0, threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, sum(anonymous_bytes(child.pid) for child in psutil.Process().children()))

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = time.perf_counter()
    try:
        report = call()
    finally:
        done.set()
        watcher.join()
    print(f"{label}: {time.perf_counter() - start:.1f} s, peak anonymous memory {peak / MB:.0f} MB")
    return report, peak


def run(path, tensors):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    results = session.run(None, {each.name: tensors[each.name] for each in session.get_inputs()})
    return dict(zip((each.name for each in session.get_outputs()), results, strict=True))


def run_bundle(bundle, folder):
    with zipfile.ZipFile(bundle) as archive:
        archive.extractall(folder)
    tensors = {"t0": X}
    for partition in json.loads((folder / "manifest.json").read_text())["partitions"]:
        tensors |= run(folder / partition["onnx"], tensors)
    return tensors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=36, help="Of 64 MiB each.")
    layers = parser.parse_args().layers
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        expected = write_model(folder, layers)
        model, output = folder / "model.onnx", folder / "out"
        weights = (folder / "weights.bin").stat().st_size
        print(f"weights: {weights / MB:.0f} MB")
        _, peak = measured("plan", lambda: seamline.plan(model, options=OPTIONS))
        report, _ = measured("compile", lambda: seamline.optimize(model, output, OPTIONS))
        print(
            "artifacts:",
            ", ".join(f"{p.name} {p.stat().st_size / MB:.0f} MB" for p in sorted(output.iterdir())),
        )
        results = (
            run(output / "partitioned.onnx", {"t0": X}),
            run_bundle(output / "bundle.zip", folder / "parts"),
        )
        error = max(np.abs(found[f"t{layers}"] - expected).max() for found in results)
    executors = [partition.executor for partition in report.partitions]
    checks = {
        f"planning takes {peak / weights:.0%} of the weights, under 25%": 0 < peak < weights / 4,
        f"the partitions are {executors}": executors == ["op-list", "onnxruntime", "op-list"],
        f"verification {report.verification.outcome}": report.verification.outcome == "passed",
        f"partitioned.onnx and the bundle are within {error:.1e} of NumPy": error < 1e-4,
    }
    for claim, holds in checks.items():
        print("ok  " if holds else "FAIL", claim)
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
