"""Work that is begun in hope: it must be neither repeated, nor handed back when the plan changes."""

import hashlib
import json
import threading
import zipfile
from types import SimpleNamespace

import numpy as np
import onnx
import pytest

from seamline.backends.tensorrt.backend import TensorRTRtx
from seamline.pipeline.build.engines import Forge
from seamline.pipeline.build.local import LocalBuilder, worth_building_at_once
from seamline.pipeline.output.package import Packer
from seamline.pipeline.run import run
from seamline.pipeline.task import Task
from seamline.schema.build import BuildRequest
from seamline.schema.config import PipelineConfig
from seamline.schema.options import Options
from tests.pipeline.harness import Result, noise, parse
from tests.pipeline.test_cache import Folder
from tests.pipeline.test_repair import RESIZED_RECURRENCE

DENSE = parse("m (float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }", w=noise(64, 64))
FILTERED = parse(
    """m (float[N,64] x) => (float[2,K] y) {
        [dense] h = MatMul(x, w) [relu] r = Relu(h) i = NonZero(r) [cast] f = Cast<to=1>(i) y = Sin(f) }""",
    w=noise(64, 64),
)
ROWS = {"N": [1, 2, 4]}


class Recorder:
    """The real builder, in a process of its own as on a worker."""

    def __init__(self, builder):
        self._builder = builder
        self.asked = threading.Event()
        self.requests = []

    def build(self, requests):
        self.requests += requests
        self.asked.set()
        return self._builder.build(requests)

    def operators(self):
        graphs = (onnx.load(each.onnx, load_external_data=False).graph for each in self.requests)
        return [[node.op_type for node in graph.node] for graph in graphs]


@pytest.fixture(scope="module")
def second_builder():
    with LocalBuilder(PipelineConfig()) as builder:
        yield builder


@pytest.fixture
def shared(second_builder):
    return Recorder(second_builder)


@pytest.fixture
def job(pipeline, warm_builder, shared, tmp_path_factory):
    def job(model, dims, **hooks):
        folder = tmp_path_factory.mktemp("job")
        onnx.save(model, folder / "model.onnx")
        task = Task(
            model=folder / "model.onnx",
            options=Options.parse({"dims": dims, "min_partition_size": 1}),
            output=tmp_path_factory.mktemp("output") / "artifacts",
            workspace=tmp_path_factory.mktemp("work"),
        )
        task.output.mkdir()
        return Result(run(task, warm_builder, builder=shared, **hooks), task.output, task.model)

    return job


def test_a_settled_part_is_begun_before_the_build_stage_and_built_once(job, shared):
    early = []

    def on_progress(progress):
        if progress.message == "Building":
            early.append(shared.asked.wait(60) and shared.operators())

    result = job(FILTERED, ROWS, on_progress=on_progress)
    assert early == [[["MatMul", "Relu"]]]
    assert shared.operators() == [["MatMul", "Relu"], ["Cast", "Sin"]]
    assert (result.report.summary.engines, result.report.verification.outcome) == (2, "passed")
    result.check({"x": noise(3, 64)})


def test_a_part_that_is_known_to_need_repair_is_not_begun(job, shared, tmp_path):
    model = onnx.ModelProto()
    model.CopyFrom(RESIZED_RECURRENCE)
    model.graph.node.add(op_type="NonZero", input=["y"], output=["where"])
    model.graph.output.add(name="where")
    assert job(model, {"L": [2, 4, 8]}, cache=Folder(tmp_path)).report.repairs[0].builds > 0

    shared.requests.clear()
    model.graph.initializer[0].raw_data = np.float32([1, 2, 3, 4]).tobytes()
    assert job(model, {"L": [2, 4, 8]}, cache=Folder(tmp_path)).report.repairs[0].builds == 0
    assert len(shared.requests) == 1


@pytest.mark.parametrize("maps", [True, False])
def test_only_a_backend_that_reads_external_data_is_given_it(job, shared, monkeypatch, maps):
    monkeypatch.setattr(TensorRTRtx, "reads_external_data", maps)
    result = job(DENSE, ROWS)
    (request,) = shared.requests
    (weight,) = onnx.load(request.onnx, load_external_data=False).graph.initializer
    assert (request.weights is not None, not weight.raw_data) == (maps, maps)
    assert (result.unpack() / "engines/p0.engine").stat().st_size > 64 * 64 * 4
    result.check({"x": noise(3, 64)})


def test_the_artifacts_hold_the_repaired_graph_and_their_told_hashes_are_true(job, tmp_path):
    told = {}
    result = job(RESIZED_RECURRENCE, {"L": [2, 4, 8]}, on_digest=told.__setitem__, cache=Folder(tmp_path))
    assert {"bundle.zip", "partitioned.onnx"} <= {path.name for path in told}
    assert told == {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in told}

    with zipfile.ZipFile(result.output / "bundle.zip") as bundle:
        *members, last = bundle.namelist()
        assert members == ["parts/p0.onnx", "engines/p0.engine"]
        hashes = {name: hashlib.sha256(bundle.read(name)).hexdigest() for name in members}
        assert json.loads(bundle.read(last))["files"] == hashes
        part = onnx.load_from_string(bundle.read("parts/p0.onnx")).graph
    (function,) = onnx.load(result.output / "partitioned.onnx").functions
    assert all(any("lift_resize" in node.name for node in each.node) for each in (part, function))


@pytest.mark.parametrize(("last", "refused"), [("Sin", []), ("Det", ["last"])])
def test_nodes_that_are_parsed_together_get_the_verdicts_that_they_get_alone(pipeline, last, refused):
    chain = " ".join(f"t{n + 1} = LeakyRelu<alpha={(n + 1) / 64}>(t{n})" for n in range(40))
    model = f"""m (float[3,3] t0) => (y, int64[2,K] i) {{
        {chain} [last] y = {last}(t40) [filter] i = NonZero(t40) }}"""
    result = pipeline(model, kind="plan", min_partition_size=1)
    assert sorted(result.reasons) == ["filter", *refused]


def test_a_trial_takes_up_an_early_build_and_does_not_overwrite_its_engine(job, monkeypatch):
    start_early, trials = Forge.start_early, []

    def then_try(forge, parts):
        start_early(forge, parts)
        trials.extend(forge.trial(p.group.executor, p.given, p.profiles, None) for p in parts)
        assert forge.builds == 0

    monkeypatch.setattr(Forge, "start_early", then_try)
    assert job(FILTERED, ROWS).report.summary.engines == 2
    assert [result.fault for result in trials] == [None]


def test_where_engines_are_timed_nothing_is_begun_in_hope(job, shared, monkeypatch):
    monkeypatch.setattr(Forge, "times_engines", True)
    begun = {}

    def on_progress(progress):
        begun.setdefault(progress.stage, (len(shared.requests), len(drafts)))

    drafts, opening = [], Packer._open
    monkeypatch.setattr(Packer, "_open", lambda *arguments: drafts.append(1) or opening(*arguments))
    job(FILTERED, ROWS, on_progress=on_progress).check({"x": noise(3, 64)})
    assert (begun["build"], begun["package"], len(drafts)) == ((0, 0), (2, 0), 1)


@pytest.mark.parametrize(
    ("cores", "large", "shares_cores", "width"),
    [(2, 2, True, 1), (2, 2, False, 2), (2, 3, True, 2), (8, 3, True, 3), (1, 1, True, 1)],
)
def test_verification_gets_a_core_unless_builds_would_queue(
    tmp_path, monkeypatch, cores, large, shares_cores, width
):
    monkeypatch.setattr("seamline.pipeline.build.local.usable_cores", lambda: cores)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=2**40))
    (path := tmp_path / "large.onnx").write_bytes(bytes(2**23))
    request = BuildRequest(backend="tensorrt-rtx", onnx=path, engine=path, shares_cores=shares_cores)
    assert worth_building_at_once([request] * large) == width
