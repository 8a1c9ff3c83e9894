"""Verification runs a backend's network in place of its partition's file, and says how far it came."""

import json
from pathlib import Path

import numpy as np
import pytest

from seamline.backends import registry
from seamline.pipeline.build.local import LocalBuilder
from seamline.pipeline.cpu.sessions import CpuSession
from seamline.schema.config import PipelineConfig
from tests.pipeline.harness import Pipeline, noise, parse
from tests.pipeline.test_accuracy import quantised_layers
from tests.pipeline.test_cache import Folder
from tests.pipeline.test_verify import plant_wrong_weight

CHAIN = parse(
    """m (float[4,8] x) => (float[4,8] y) {
    [mix] a = MatMul(x, w)  [sin] b = Sin(a)  [tanh] c = Tanh(b)  [sub] d = Sub(c, x)
    [abs] e = Abs(d)  [sin2] f = Sin(e)  [again] y = MatMul(f, w) }""",
    w=noise(8, 8) / 3,
)


@pytest.fixture(scope="module")
def plugin_builder():
    with pytest.MonkeyPatch.context() as patch, LocalBuilder(PipelineConfig()) as builder:
        patch.syspath_prepend(Path(__file__).parent / "plugin")
        registry.available.cache_clear()
        yield builder
    registry.available.cache_clear()


@pytest.fixture
def job(plugin_builder, tmp_path):
    def job(faults, model=CHAIN, backend="misreading", **options):
        pipeline = Pipeline(plugin_builder, tmp_path)
        return pipeline(model, backend=backend, backend_options=faults, min_partition_size=1, **options)

    return job


def levels(result):
    """The job's and each partition's, on which the report and the manifest agree."""
    report = result.report
    found = report.verification.level, [part.verification.level for part in report.partitions]
    manifest = json.loads((result.unpack() / "manifest.json").read_text())
    written = [part["verification"]["level"] for part in manifest["partitions"]]
    assert (manifest["provenance"]["verification_level"], written) == found
    return found


def test_a_network_is_verified_in_no_more_runs_than_a_graph(job, monkeypatch):
    runs, run = [], CpuSession.run
    monkeypatch.setattr(CpuSession, "run", lambda *given: runs.append(1) or run(*given))
    assert levels(job({}, backend="faulty")) == ("graph", ["graph"])
    of_graph = len(runs)
    assert levels(job({})) == ("network", ["network"])
    assert len(runs) == 2 * of_graph


def test_each_misread_node_is_moved_with_what_was_seen_at_it(job):
    result = job({"takes": {"Sin": "Cos"}})
    assert result.reasons == {"sin": "misread", "sin2": "misread"}
    first, second = (each.detail for each in result.report.fallbacks)
    assert "'b' is wrong" in first
    assert "'f' is wrong" in second
    (repair,) = result.report.repairs
    assert (repair.fault, repair.action, repair.nodes) == ("misread", "fallback", ("sin",))
    assert levels(result) == ("network", ["network", "graph", "network", "graph", "network"])
    result.check({"x": noise(4, 8)})


def test_a_rule_for_refused_nodes_keeps_a_misread_one_in_the_engine(job):
    result = job({"takes": {"Sub": "Add"}})
    assert [(each.fault, each.action) for each in result.report.repairs] == [("misread", "rewrite")]
    assert (result.reasons, levels(result)) == ({}, ("network", ["network"]))


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_misreading_costs_no_other_node_its_lower_precision(job, precision):
    result = job({"takes": {"Tanh": "Neg"}}, precision=precision)
    assert result.reasons == {"tanh": "misread"}
    excluded = job({}, precision=precision, exclude_ops=["Tanh"]).report
    assert result.report.precision == excluded.precision
    assert result.report.partitions[-1].precision == precision
    assert levels(result)[0] == "network"


def test_a_fault_of_our_own_is_no_misreading(job, monkeypatch):
    plant_wrong_weight(monkeypatch, "w", 0.1)
    report = job({}).report
    assert (report.failure.code, report.repairs) == ("verification_failed", ())


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        ({"unread": "Tanh"}, "The layer 'tanh'"),
        ({"takes": {"Tanh": "Nonsense"}}, "cannot run what was read back"),
        ({"crashes": True}, "crashed"),
        ({"raises": True}, "KeyError: 'no such layer'"),
    ],
)
def test_a_network_that_cannot_be_checked_is_named_and_nothing_is_claimed(job, faults, cause):
    text = "m (float[4] x) => (float[4] y) { [tanh] y = Tanh(x) }"
    result = job(faults, text, gates={"min_verification_level": "network"})
    report = result.report
    assert (report.verification.outcome, report.repairs) == ("passed", ())
    assert levels(result) == ("graph", ["graph"])
    told = (
        report.partitions[0].verification.unchecked,
        report.verification.limitations,
        [report.failure.detail],
    )
    assert all(cause in text for (text,) in told)


def test_the_job_has_the_level_of_its_weakest_engine(job):
    result = job({"unread": "Abs"}, exclude_ops=["Tanh"])
    assert levels(result) == ("graph", ["network", "graph", "graph"])


def test_a_misreading_is_found_beside_a_layer_that_cannot_be_read(job):
    result = job({"unread": "Abs", "takes": {"Tanh": "Neg"}})
    assert (result.reasons, levels(result)[0]) == ({"tanh": "misread"}, "graph")


def test_a_wrong_shape_that_stops_the_network_is_a_misreading(job):
    text = "m (float[N,8] x) => (float[N,8] y) { [tanh] a = Tanh(x) b = Abs(a) y = Add(b, x) }"
    result = job({"takes": {"Tanh": "Transpose"}}, text, dims={"N": [2, 3, 4]})
    assert (result.reasons, levels(result)[0]) == ({"tanh": "misread"}, "network")


def test_a_tight_tolerance_makes_no_misreading_of_rounding(job):
    assert levels(job({"rounds": True}))[0] == "network"
    text = parse("m (float[4,8] x) => (float[4,8] y) { y = Mul(x, w) }", w=noise(4, 8))
    result = job({"rounds": True}, text, tolerance={"atol": 0})
    assert (result.report.verification.outcome, result.report.repairs) == ("passed", ())
    assert levels(result)[0] == "graph"


def test_an_ill_conditioned_network_is_not_said_to_match_because_its_graph_does(job):
    model = parse("m (float[256] x) => (float[256] y) { a = Mul(x, big) y = Sin(a) }", big=np.float32(3e6))
    verification = job({"scales": {"big": 1 + 2e-7}}, model).report.verification
    assert (verification.outcome, verification.level) == ("inconclusive", "network")
    assert [each.outcome for each in verification.partitions] == ["inconclusive"]
    assert "every partition matches" not in verification.detail


def test_reused_engines_and_repairs_are_verified_again(job, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    first, again = (job({"takes": {"Tanh": "Neg"}}, cache=Folder(cache)) for _ in range(2))
    assert any("repairs were reused" in note for note in again.report.notes)
    assert (again.report.reused, again.reasons) == (("p0", "p2"), {"tanh": "misread"})
    assert levels(again) == levels(first) == ("network", ["network", "graph", "network"])


def test_without_an_engine_the_graphs_are_all_and_without_a_run_there_is_no_level(job):
    assert levels(job({}, exclude_nodes=["*"])) == ("graph", ["graph"])
    unloadable = "m (float[4] x) => (float[4] y) { y = com.microsoft.Nonsense(x) }"
    for report in (job({}, kind="plan").report, job({}, unloadable).report):
        assert (report.verification.level, report.partitions[0].verification) == (None, None)


@pytest.mark.parametrize(
    "options", [{}, {"targets": ["sm86", "sm89"]}, {"backend_options": {"lift_scalars": True}}]
)
def test_a_cached_tensorrt_engine_has_the_level_of_a_fresh_one(pipeline, tmp_path, options):
    (cache := tmp_path / "cache").mkdir()
    text = "g(float[4] x, float s) => (float y) { a = Mul(x, s) y = ReduceSum<keepdims=0>(a) }"
    reports = [pipeline(text, cache=Folder(cache), min_partition_size=1, **options).report for _ in range(2)]
    assert [(each.reused, each.verification.level) for each in reports] == [
        ((), "network"),
        (("p0",), "network"),
    ]


def test_a_quantised_network_is_held_to_more_than_accuracy(job):
    model = quantised_layers(4, 64)
    # This moves values to other steps, which a tolerance would take for a fault.
    sound = job({"scales": {"b0": 1 + 1e-5, "t": 1 + 1e-6}}, model)
    assert (sound.report.verification.outcome, sound.report.repairs) == ("passed", ())
    assert levels(sound) == ("network", ["network"])
    # And this is well within the default accuracy.
    misread = job({"scales": {"b2": 1.2}}, model).report
    assert ([each.fault for each in misread.repairs], misread.verification.outcome) == (["misread"], "passed")
