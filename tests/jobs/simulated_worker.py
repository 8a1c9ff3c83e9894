"""A worker whose processes share a simulated GPU: simulated_worker.py FOLDER sm89, or `none` for no GPU.

A simulated engine is computed from the graph that it was built from, so every worker leaves those in FOLDER.
There it also lists each request to its GPU, and a timing waits while the file `hold` exists.
"""

import functools
import hashlib
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from seamline.isolation import child
from seamline.nvidia import device as devices
from seamline.schema.device import Device


def install(folder, capability):
    """In this process, and in each child that it starts."""
    device = None
    if capability != "none":
        device = Device(
            name=f"Simulated {capability}", capability=capability, memory_bytes=2**30, driver="13.0"
        )
    devices.find_device = lambda index=0: device
    call = f"from tests.jobs.simulated_worker import install; install({folder!r}, {capability!r});"
    child._BOOTSTRAP = child._BOOTSTRAP.replace("from seamline", f"{call} from seamline", 1)

    from seamline.pipeline.build import local as building
    from seamline.pipeline.execution import local as executing

    building._compile = _recording(building._compile, Path(folder))
    executing._perform = _simulating(executing._perform, Path(folder), device)


def _graph_of(engine, shared):
    return shared / hashlib.sha256(engine.read_bytes()).hexdigest() / "graph.onnx"


def _recording(build, shared):
    @functools.wraps(build)
    def record(request, config):
        warnings = build(request, config)
        graph = _graph_of(request.engine, shared)
        graph.parent.mkdir(exist_ok=True)
        shutil.copy(request.onnx, graph)
        if (weights := request.weights or request.onnx.with_name("weights.bin")).exists():
            shutil.copy(weights, graph.parent)
        return warnings

    return record


def _simulating(perform, shared, device):
    @functools.wraps(perform)
    def simulate(work, folder, config):
        _simulate_gpu(shared, device)
        kind = "timing" if work["items"][0]["baseline"] else "execution"
        with (shared / f"requests-{device.capability}").open("a") as file:
            print(kind, os.getppid(), file=file)
        while kind == "timing" and (shared / "hold").exists():
            time.sleep(0.02)
        return perform(work, folder, config)

    return simulate


@functools.cache
def _simulate_gpu(shared, device):
    import onnx
    import pytest

    from seamline.runtime.engine import Engine
    from tests.runtime import rigs

    patch = pytest.MonkeyPatch()
    gpu = rigs.simulated(patch).gpu
    gpu.device = device

    def load(program, partition, index):
        engine = program.files[partition.engine]
        with tempfile.NamedTemporaryFile(suffix=".onnx") as whole:
            onnx.save(onnx.load(_graph_of(engine, shared)), whole.name)
            gpu.engines.register(engine, Path(whole.name), partition)
            return Engine(program, partition, index)

    patch.setattr("seamline.runtime.session.Engine", load)
    patch.setattr("seamline.pipeline.execution.work._TIMING_SECONDS", 0)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).parents[2]))
    install(*sys.argv[1:])
    sys.argv[1:] = ["worker"]

    from seamline.cli.main import main

    main()
