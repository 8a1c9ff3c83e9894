"""Running the real pipeline in the test's own process, and checking its results as a user would."""

import json
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from seamline.pipeline.run import run
from seamline.pipeline.task import Task
from seamline.schema.config import PipelineConfig
from seamline.schema.options import Options
from seamline.schema.report import Report


def parse(text, opset=18, **weights):
    """A model from the ONNX text of its graph. Keyword arguments become initializers."""
    if not text.lstrip().startswith("<"):
        text = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>\n{text}'
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), n) for n, w in weights.items())
    return model


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def run_onnx(model, feeds):
    """Stock ONNX Runtime, on a path or a ModelProto. Takes what it needs from `feeds`."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    results = session.run(None, {each.name: feeds[each.name] for each in session.get_inputs()})
    return dict(zip((each.name for each in session.get_outputs()), results, strict=True))


def assert_close(actual, expected, tolerance=1e-5):
    if isinstance(expected, list | dict):
        assert len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_close(actual[key], expected[key], tolerance)
        return
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)


@dataclass
class Result:
    report: Report
    output: Path
    model: Path

    @property
    def groups(self):
        return [(each.executor, set(each.nodes)) for each in self.report.partitions]

    @property
    def accelerated(self):
        return [nodes for executor, nodes in self.groups if executor != "onnxruntime"]

    @property
    def reasons(self):
        return {each.node: each.reason for each in self.report.fallbacks}

    def profile(self, tensor):
        """Of the first accelerated partition that takes this tensor."""
        inputs = (i for p in self.report.partitions if p.executor != "onnxruntime" for i in p.inputs)
        return next(each.profile for each in inputs if each.name == tensor)

    def unpack(self):
        folder = self.output.parent / "unpacked"
        with zipfile.ZipFile(self.output / "bundle.zip") as bundle:
            bundle.extractall(folder)
        return folder

    def chain(self, feeds):
        """The bundle's ONNX files in the manifest's order, passing tensors by name."""
        folder = self.unpack()
        manifest = json.loads((folder / "manifest.json").read_text())
        tensors = dict(feeds)
        for partition in manifest["partitions"]:
            tensors |= run_onnx(folder / partition["onnx"], tensors)
        return {each["name"]: tensors[each["name"]] for each in manifest["outputs"]}

    def check(self, feeds, expected=None, tolerance=1e-5):
        """Both the bundle and partitioned.onnx give what the uploaded model gives."""
        expected = run_onnx(self.model, feeds) if expected is None else expected
        assert_close(self.chain(feeds), expected, tolerance)
        assert_close(run_onnx(self.output / "partitioned.onnx", feeds), expected, tolerance)


class Pipeline:
    """`pipeline(model, samples=[feeds], **options)`; the fixture of that name keeps one warm builder."""

    def __init__(self, builder, folder):
        self._builder = builder
        self._folder = folder
        # Other machines' GPUs: a `Gpus` that also has `devices`.
        self.gpus = None

    def __call__(
        self,
        model,
        *,
        samples=None,
        calibration=None,
        config=None,
        cache=None,
        neighbours=False,
        baseline=None,
        **options,
    ):
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        if isinstance(model, str):
            model = parse(model)
        if isinstance(model, onnx.ModelProto):
            (folder / "model.onnx").write_bytes(model.SerializeToString())
            model = folder / "model.onnx"
        if isinstance(samples, list):
            samples = write_samples(folder / "samples.zip", samples)
        for name in ("output", "work"):
            (folder / name).mkdir()
        task = Task(
            model=model,
            samples=samples,
            calibration=calibration,
            options=Options.parse(options),
            output=folder / "output",
            workspace=folder / "work",
            neighbours=neighbours,
            baseline=baseline,
            gpus=self.gpus and self.gpus.devices,
            config=config or PipelineConfig(),
        )
        return Result(run(task, self._builder, cache=cache, gpus=self.gpus), task.output, model)


def write_samples(path, samples):
    with zipfile.ZipFile(path, "w") as archive:
        for number, feeds in enumerate(samples):
            with archive.open(f"{number}.npz", "w") as member:
                np.savez(member, **feeds)
    return path
