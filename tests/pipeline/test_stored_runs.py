"""A job takes the uploaded model's results from the cache, and only those that are its own."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from seamline.pipeline.cpu.sessions import CpuSessions
from seamline.pipeline.reference import stored
from seamline.pipeline.tensor_files import read_tensors, write_tensors
from seamline.schema.options import Options
from tests.pipeline.harness import noise
from tests.pipeline.test_cache import LAYERS, OPTIONS, Folder, layers

CALL = """<ir_version: 10, opset_import: ["": 18, "own": 1]>
    m (float[N,16] x) => (float[N,16] y) { h = MatMul(x, w1) s = own.f(h) y = MatMul(s, w2) }
    <domain: "own", opset_import: ["": 18]> f (a) => (b) { b = Tanh(a) }"""


@pytest.fixture
def cache(tmp_path):
    (tmp_path / "cache").mkdir()
    return Folder(tmp_path / "cache")


@pytest.fixture
def job(pipeline, cache, monkeypatch):
    """Gives how often ONNX Runtime ran the uploaded model, and the verification."""
    runs, original = [], CpuSessions.open

    def counting(self, model, **settings):
        session = original(self, model, **settings)
        if model.graph.name == "m" and "parallelism" in settings:
            run = session.run
            session.run = lambda feeds: runs.append(feeds) or run(feeds)
        return session

    def job(model=None, **options):
        runs.clear()
        report = pipeline(model or layers(), **{"cache": cache} | OPTIONS | options).report
        assert report.verification.outcome == "passed"
        return len(runs), report.verification

    monkeypatch.setattr(CpuSessions, "open", counting)
    return job


def test_another_precision_or_target_does_not_run_the_model_again(job):
    samples = [{"x": noise(3, 16)}]
    runs, first = job(samples=samples)
    assert runs > len(first.cases) > 3
    assert job(samples=samples, targets=["sm89"]) == (0, first)
    runs, half = job(samples=samples, precision="fp16")
    assert (runs, half) == (0, job(samples=samples, precision="fp16", cache=None)[1])


def test_only_new_inputs_are_run(job):
    every, _ = job()
    assert job(dims={"N": [1, 2, 5]})[0] in (1, 2)
    assert job(seed=1)[0] == every


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (layers(), layers(w2=noise(16, 16, seed=2))),
        (layers(), layers(LAYERS.replace("0.1", "0.2"))),
        (layers(), layers(LAYERS.replace("s = Sin", "t = Sin").replace("(s,", "(t,"))),
        (layers(CALL), layers(CALL.replace("Tanh", "Sigmoid"))),
    ],
    ids=["weight", "attribute", "inner name", "function"],
)
def test_a_changed_model_is_run(job, before, after):
    assert job(before)[0] == job(after)[0] > 0


def test_changed_weights_beside_the_same_file_are_run(job, tmp_path):
    def runs(seed):
        (folder := tmp_path / str(seed)).mkdir()
        model = layers(w1=noise(16, 16, seed=seed))
        onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w", size_threshold=0)
        return job(folder / "m.onnx", neighbours=True)[0]

    assert runs(1) == runs(2) > 0
    assert (tmp_path / "1" / "m.onnx").read_bytes() == (tmp_path / "2" / "m.onnx").read_bytes()


@pytest.mark.parametrize("name", ["_processor", "library_versions"])
def test_another_processor_or_library_runs_the_model(job, monkeypatch, name):
    every, _ = job()
    monkeypatch.setattr(stored, name, lambda: "other")
    assert job()[0] == every


def test_a_plan_with_other_cuts_gets_its_own_tensors(job):
    job(exclude_ops=[])
    assert job() == job(cache=None)


@pytest.mark.parametrize(
    "damage",
    [lambda old: b"", lambda old: old[:-1], lambda old: old.replace(b"float32", b"object")],
    ids=["emptied", "cut", "retyped"],
)
def test_a_damaged_entry_is_run_again_and_replaced(job, cache, damage):
    first = job()
    for path in cache.path.iterdir():
        if (content := path.read_bytes()).startswith(b'{"map"'):
            path.write_bytes(damage(content))
    assert job() == first
    assert job() == (0, first[1])


def test_a_job_without_the_cache_neither_reads_nor_writes_it(job, cache, monkeypatch):
    every, _ = job()
    entries, parse = set(cache.path.iterdir()), Options.parse
    monkeypatch.setattr(Options, "parse", lambda given: parse(given | {"cache": False}))
    assert job()[0] == job(seed=1)[0] == every
    assert set(cache.path.iterdir()) == entries


def test_every_kind_of_value_comes_back_as_it_was(tmp_path):
    results = {
        "scalar": np.array(-0.0, np.float32),
        "empty": np.zeros((2, 0), np.int64),
        "strided": noise(4, 3).T,
        "flags": np.array([True, False]),
        "brain": np.array([1.5, np.nan], ml_dtypes.bfloat16),
        "text": np.array([["a\nb", "ü"]], object),
        "sequence": [noise(2), noise(3)],
        "scores": [{1: 0.25, 2: float("inf")}, {"map": 1.0}],
        "absent": None,
    }
    write_tensors(tmp_path / "entry", results)
    found = read_tensors(tmp_path / "entry")
    np.testing.assert_equal({**found, "brain": 0}, {**results, "brain": 0})
    assert repr(found) == repr(results)
