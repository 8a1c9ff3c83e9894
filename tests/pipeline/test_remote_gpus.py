"""Jobs on a machine without a GPU, whose targets' engines other machines execute."""

import json
import threading
import zipfile
from collections import Counter

import ml_dtypes
import numpy as np
import pytest

from seamline.errors import ExecutionError, NoWorkerError
from seamline.pipeline.build.engines import EngineBuilder
from seamline.pipeline.checks.engines import EngineCheck
from seamline.pipeline.cpu.sessions import CpuSessions
from seamline.pipeline.execution.calls import GpuCalls, Workload
from seamline.pipeline.reference.runs import Reference
from seamline.runtime.program import Program
from seamline.schema.execution import GpuResult
from seamline.schema.tensor import Tensor
from tests.pipeline.gpus import OtherMachines, device
from tests.pipeline.harness import assert_close, noise, parse
from tests.pipeline.test_gpu_checks import CHAIN, KEEP, chain, sin_as_cos

TARGETS = ["sm86", "sm89"]


@pytest.fixture
def gpus(pipeline, monkeypatch, tmp_path):
    pipeline.gpus = OtherMachines(monkeypatch, tmp_path, TARGETS)
    return pipeline.gpus


def manifest_of(path):
    with zipfile.ZipFile(path) as bundle:
        return json.loads(bundle.read("manifest.json"))


def test_each_target_is_executed_and_timed_on_its_own_gpu(pipeline, gpus):
    both = threading.Barrier(2)
    gpus.on_arrival = lambda _: both.wait(timeout=60)
    gpus.latency = lambda: {"sm86": 4.0, "sm89": 2.0}[gpus.target]
    gpus.speedup = lambda _: {"sm86": 3.0, "sm89": 1.5}[gpus.target]
    gates = {"min_verification_level": "engine", "max_latency_ms": 3, "min_speedup": 2}
    result = pipeline(chain(), targets=TARGETS, exclude_ops=["Sin"], gates=gates, **KEEP)
    report = result.report
    assert (report.verification.outcome, report.verification.engines_executed) == ("passed", True)
    assert [(each.target, each.device) for each in report.measurements] == [(t, device(t)) for t in TARGETS]
    assert (report.measurement.target, report.partitions[0].measurement.target) == ("sm86", "sm86")
    assert [(gate.passed, gate.actual) for gate in report.gates] == [
        (True, "engine"),
        (False, 4),
        (False, 1.5),
    ]
    for target in TARGETS:
        manifest = manifest_of(result.output / f"bundle-{target}.zip")
        assert manifest["partitions"][0]["measurement"]["device"]["capability"] == target
        assert manifest["provenance"]["engines_executed"]
        assert f"Latency on {target}" in (result.output / "summary.md").read_text()
        assert f"on Simulated {target}" in (result.output / "report.html").read_text()


def test_the_work_is_not_repeated_for_each_partition_or_target(pipeline, gpus, monkeypatch):
    opened, compare, open_session = [], EngineCheck._compare, CpuSessions.open

    def counting(self, piece, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(CpuSessions, "open", lambda s, m, **k: opened.append(m) or open_session(s, m, **k))
            return list(compare(self, piece, *arguments))

    monkeypatch.setattr(EngineCheck, "_compare", counting)
    weight = noise(64, 64) / 8
    pipeline(parse(CHAIN.replace("8", "64"), w=weight), targets=TARGETS, exclude_ops=["Sin"], **KEEP)
    assert len(opened) == 2
    assert Counter(request.target for request in gpus.requests) == {"sm86": 5, "sm89": 5}
    sent = {(name, content) for each in gpus.contents for name, content in each.items()}
    assert [content for name, content in sent if name.endswith(".weights")] == [weight.tobytes()]
    assert len({name for name, _ in sent if name.endswith(".engine")}) == 2 * 3


def test_what_is_wrong_on_any_one_target_is_repaired(pipeline, gpus):
    def fault(graph):
        if gpus.target == "sm89":
            sin_as_cos(graph)
        elif any(node.op_type == "Relu" for node in graph.node):
            raise ExecutionError("A CUDA call failed with CUDA_ERROR_ILLEGAL_ADDRESS.")

    gpus.fault = fault
    result = pipeline(chain(), targets=TARGETS, **KEEP)
    report = result.report
    assert result.reasons == {"relu": "wrong_results", "sin": "wrong_results"}
    assert [each.error.split(":")[0] for each in report.repairs] == [
        f"The engine fails on the GPU for {target}" for target in TARGETS
    ]
    assert (report.verification.outcome, report.verification.level) == ("passed", "engine")


def test_a_bundle_that_is_wrong_on_one_target_is_not_handed_back(pipeline, gpus):
    gpus.fault = lambda graph: (gpus.target, graph.name) == ("sm86", "whole") and sin_as_cos(graph)
    result = pipeline(chain(), targets=TARGETS, exclude_ops=["Neg"], **KEEP)
    assert "on the GPU for sm86, each engine matches alone, but together" in result.report.failure.detail
    (output,), (accuracy,) = result.report.verification.outputs, result.report.verification.accuracy
    assert (output.outcome, output.target, accuracy.cosine < 0.99) == ("failed", "sm86", True)
    assert not list(result.output.glob("bundle*"))


@pytest.mark.parametrize("is_online", [False, True])
def test_a_target_without_a_working_gpu_is_not_counted_as_executed(pipeline, gpus, is_online):
    def broken(_):
        if gpus.target == "sm86":
            raise ExecutionError("A CUDA call failed with CUDA_ERROR_OUT_OF_MEMORY.")

    gpus.fault = broken
    if not is_online:
        del gpus.devices["sm86"]
    report = pipeline(chain(), targets=TARGETS, gates={"max_latency_ms": 100}, **KEEP).report
    verification = report.verification
    assert (verification.engines_executed, verification.level, report.repairs) == (False, "network", ())
    assert verification.detail.endswith("not executed: those for sm86.")
    assert [each.target for each in report.measurements] == ["sm89"]
    assert "no latency was measured for sm86" in report.failure.detail
    assert any("OUT_OF_MEMORY" in note for note in report.notes) == is_online


@pytest.mark.parametrize(("slow", "reasons"), [(["sm86"], set()), (TARGETS, {"slower"})])
def test_a_partition_is_handed_back_only_if_it_is_slower_on_every_target(pipeline, gpus, slow, reasons):
    gpus.speedup = lambda _: 0.5 if gpus.target in slow else 3.0
    graph = "g(float[512, 512] x) => (float[512, 512] y) { y = MatMul(x, w) }"
    result = pipeline(parse(graph, w=noise(512, 512) / 23), targets=TARGETS)
    assert set(result.reasons.values()) == reasons


def test_another_machines_gpu_changes_neither_what_is_built_nor_when(pipeline, gpus, monkeypatch, tmp_path):
    gpus.devices = {}
    without = pipeline(chain(), **KEEP).report
    building, build, run = threading.Event(), EngineBuilder.build, Reference.__init__
    monkeypatch.setattr(EngineBuilder, "build", lambda *given: building.set() or build(*given))
    waits = []
    monkeypatch.setattr(Reference, "__init__", lambda *given: waits.append(building.wait(60)) or run(*given))
    gpus.devices, drafts = {"": device("sm120")}, []
    gpus.on_arrival = lambda _: drafts.append(any(tmp_path.rglob("draft-*/bundle.zip")))
    report = pipeline(chain(), **KEEP).report
    assert (report.verification.engines_executed, report.toolchains) == (True, without.toolchains)
    assert (waits, all(drafts)) == ([True], True)


def test_losing_the_gpus_ends_the_job_and_condemns_no_node(pipeline, gpus):
    def leave(_):
        if len(gpus.requests) >= 2:
            raise NoWorkerError("No worker is left.")

    gpus.on_arrival = leave
    with pytest.raises(NoWorkerError):
        pipeline(chain(), targets=TARGETS, **KEEP)


def passing_through(**dtypes):
    tensors = tuple(Tensor(name=name, dtype=dtype, shape=None) for name, dtype in dtypes.items())
    return Program(inputs=tensors, outputs=tensors, partitions=(), files={})


def test_feeds_of_every_type_reach_the_gpu(gpus, tmp_path):
    program = passing_through(brain="bfloat16", text="string", flag="bool", items="seq(float32)")
    feeds = {
        "brain": np.array([1.5, -2], ml_dtypes.bfloat16),
        "text": np.array([["a\0", "ü"]], object),
        "flag": np.array(True),
    }
    workload = Workload({"sm89": program}, [feeds | {"items": [noise(2), noise(3)]}])
    (results,) = GpuCalls(gpus, tmp_path).execute([workload])
    assert_close(results["sm89"], [feeds])


@pytest.mark.parametrize("seed", range(5))
def test_of_many_workloads_only_those_fail_that_fail_alone(gpus, tmp_path, seed):
    random = np.random.default_rng(seed)
    kinds = random.choice(["sound", "crashes", "crashes after another"], 40, p=[0.8, 0.1, 0.1])

    class Crashing:
        def call(self, request):
            items = request.work["items"]
            for at, item in enumerate(items):
                kind = kinds[int(item["program"]["inputs"][0]["name"])]
                if kind == "crashes" or (kind == "crashes after another" and at):
                    # On odd seeds the worker is lost, with all that it had done.
                    gpus.call(request.model_copy(update={"work": {"items": items[: 0 if seed % 2 else at]}}))
                    return GpuResult(error="It crashed.")
            return gpus.call(request)

    feeds = [{str(number): noise(2, seed=number)} for number in range(len(kinds))]
    workloads = [Workload({"sm89": passing_through(**dict.fromkeys(f, "float32"))}, [f]) for f in feeds]
    for kind, case, results in zip(
        kinds, feeds, GpuCalls(Crashing(), tmp_path).execute(workloads), strict=True
    ):
        if kind == "crashes":
            assert results["sm89"].detail == "It crashed."
        else:
            assert_close(results["sm89"], [case])
