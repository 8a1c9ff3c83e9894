"""Simulated GPUs for the pipeline, in the test's own process. TensorRT builds the engines."""

import shutil
import tempfile
import threading
from pathlib import Path

import onnx

from seamline.pipeline.build.engines import EngineBuilder
from seamline.pipeline.execution import work
from seamline.pipeline.execution.local import run_on_gpu
from seamline.runtime.engine import Engine
from seamline.runtime.timing import compare
from seamline.schema.config import PipelineConfig
from seamline.schema.execution import GpuRequest
from tests.runtime import rigs
from tests.runtime.simulation import DEVICE


class Machine:
    """Stands for the GPU's process."""

    def __init__(self, monkeypatch, folder):
        self.gpu, self._folder = rigs.simulated(monkeypatch).gpu, folder
        self._built_from = {}
        # Changes the graph that an engine computes.
        self.fault = lambda graph: None
        self.speedup = lambda program: 3.0
        self.latency = lambda: 1.0
        original = EngineBuilder._request

        def request(*arguments):
            made = original(*arguments)
            self._built_from[made.engine.name] = made.onnx
            return made

        monkeypatch.setattr(EngineBuilder, "_request", request)
        monkeypatch.setattr("seamline.runtime.session.Engine", self._load)
        monkeypatch.setattr(work, "compare", self._compare)

    def call(self, function, *arguments, **limits):
        return function(*arguments)

    def close(self):
        pass

    def _load(self, program, partition, index):
        model = onnx.load(self._built_from[partition.engine])
        model.graph.name = "whole" if len(program.partitions) > 1 else "alone"
        self.fault(model.graph)
        onnx.save(model, self._folder / "computed.onnx")
        self.gpu.engines.register(program.files[partition.engine], self._folder / "computed.onnx", partition)
        return Engine(program, partition, index)

    def _compare(self, program, baseline, feeds, seconds, device):
        timed = compare(program, baseline, feeds, 0, device)
        latency = timed.latency.model_copy(update={"p50_ms": self.latency()})
        return timed.model_copy(update={"speedup": self.speedup(program), "latency": latency})


def device(capability):
    return DEVICE.model_copy(update={"name": f"Simulated {capability}", "capability": capability})


class OtherMachines(Machine):
    """A `Gpus` that sees only copies of a request's files. `target` is that of the request in progress."""

    def __init__(self, monkeypatch, folder, targets):
        super().__init__(monkeypatch, folder)
        self.devices = {target: device(target or "sm89") for target in targets}
        self.requests, self.contents, self.target = [], [], None
        self.on_arrival = lambda request: None
        self._turn = threading.Lock()

    def call(self, request):
        request = GpuRequest.model_validate_json(request.model_dump_json())
        self.on_arrival(request)
        with self._turn, tempfile.TemporaryDirectory(dir=self._folder) as made:
            self.requests.append(request)
            self.contents.append({name: path.read_bytes() for name, path in request.inputs.items()})
            self.target, self.gpu.device = request.target, self.devices[request.target or ""]
            for name, path in request.inputs.items():
                shutil.copy(path, Path(made, name))
            result = run_on_gpu(super(), request.work, Path(made), PipelineConfig())
            for name, path in request.outputs.items():
                if Path(made, name).exists():
                    shutil.copy(Path(made, name), path)
            return result
