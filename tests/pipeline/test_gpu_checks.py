"""Jobs on a machine with a GPU. TensorRT builds the engines; a simulated GPU runs them, with faults."""

import numpy as np
import onnx
import pytest

from seamline.errors import ExecutionError
from seamline.nvidia.device import find_device
from seamline.nvidia.library import load_library
from seamline.pipeline.build.timing_cache import TimingBuilder
from seamline.pipeline.execution import local
from seamline.schema.build import BuildRequest, BuildResult
from seamline.schema.config import PipelineConfig
from seamline.schema.execution import GpuRequest
from tests.backends.tensorrt.test_formats import quantised
from tests.pipeline.gpus import Machine
from tests.pipeline.harness import noise, parse
from tests.pipeline.precision.test_quantise import perceptron, rows
from tests.runtime import rigs
from tests.runtime.simulation import DEVICE

CHAIN = """g(float[n, 8] x) => (float[n, 8] y) {
    [mix] a = MatMul(x, w)  [relu] b = Relu(a)  [sin] c = Sin(b)
    [neg] d = Neg(c)  [again] y = MatMul(d, w) }"""
KEEP = {"dims": {"n": [1, 2, 4]}, "min_partition_size": 1}


@pytest.fixture
def machine(pipeline, monkeypatch, tmp_path):
    machine = Machine(monkeypatch, tmp_path)
    monkeypatch.setattr(local, "Child", lambda *_: machine)
    monkeypatch.setattr("seamline.pipeline.job.find_device", lambda: DEVICE)
    return machine


def chain():
    return parse(CHAIN, w=noise(8, 8))


def sin_as_cos(graph):
    for node in graph.node:
        node.op_type = node.op_type.replace("Sin", "Cos")


def test_engines_are_executed_and_timed(pipeline, machine):
    gates = {"engines_executed": True, "min_speedup": 2}
    report = pipeline(chain(), exclude_ops=["Sin"], gates=gates, **KEEP).report
    assert (report.failure, report.verification.outcome, report.repairs) == (None, "passed", ())
    assert report.verification.detail.endswith("Executed on the GPU, the engines match too.")
    assert [part.measurement is not None for part in report.partitions] == [True, False, True]
    assert [part.verification.level for part in report.partitions] == ["engine", "graph", "engine"]
    assert report.verification.level == "engine"
    assert (report.measurement.device, report.measurement.baseline_provider) == (
        DEVICE,
        "CPUExecutionProvider",
    )
    assert report.measurement.latency.device_memory_bytes > 0


def test_no_bundle_is_written_while_engines_are_timed(pipeline, machine, tmp_path):
    drafts = []
    machine.speedup = lambda _: drafts.append(list(tmp_path.rglob("bundle.zip"))) or 3.0
    assert (pipeline(chain(), **KEEP).output / "bundle.zip").exists()
    assert drafts == [[], []]


def test_the_node_that_an_engine_gets_wrong_is_found_and_moved(pipeline, machine):
    machine.fault = sin_as_cos
    result = pipeline(chain(), **KEEP)
    (repair,) = result.report.repairs
    assert (repair.fault, repair.nodes, repair.action) == ("wrong_results", ("sin",), "fallback")
    assert (result.reasons, result.accelerated) == (
        {"sin": "wrong_results"},
        [{"mix", "relu"}, {"neg", "again"}],
    )
    assert (result.report.verification.outcome, result.report.verification.engines_executed) == (
        "passed",
        True,
    )
    result.check({"x": noise(3, 8)})


def test_nodes_that_are_wrong_only_together_are_cut_apart(pipeline, machine):
    machine.fault = lambda graph: (
        {"Sin", "Neg"} <= {node.op_type for node in graph.node} and sin_as_cos(graph)
    )
    result = pipeline(chain(), **KEEP)
    assert (result.reasons, result.accelerated) == ({}, [{"mix", "relu", "sin"}, {"neg", "again"}])


def test_an_engine_that_crashes_is_repaired_too(pipeline, machine):
    def crash(graph):
        if any(node.op_type == "Sin" for node in graph.node):
            raise ExecutionError("A CUDA call failed with CUDA_ERROR_ILLEGAL_ADDRESS.")

    machine.fault = crash
    result = pipeline(chain(), **KEEP)
    assert result.reasons == {"sin": "wrong_results"}
    assert "ILLEGAL_ADDRESS" in result.report.fallbacks[0].detail


def test_a_bundle_that_is_wrong_only_as_a_whole_is_not_handed_back(pipeline, machine):
    machine.fault = lambda graph: graph.name == "whole" and sin_as_cos(graph)
    result = pipeline(chain(), exclude_ops=["Neg"], **KEEP)
    assert result.report.failure.code == "verification_failed"
    assert "together 'y' is wrong" in result.report.failure.detail
    assert (result.report.measurement, (result.output / "bundle.zip").exists()) == (None, False)


def test_a_gpu_that_runs_nothing_condemns_no_node(pipeline, machine):
    def broken(graph):
        raise ExecutionError("A CUDA call failed with CUDA_ERROR_OUT_OF_MEMORY.")

    machine.fault = broken
    report = pipeline(chain(), **KEEP).report
    assert (report.summary.engines, report.verification.engines_executed, report.measurement) == (
        1,
        False,
        None,
    )
    assert any("OUT_OF_MEMORY" in note for note in report.notes)


def test_a_warning_on_the_gpu_reaches_the_report(pipeline, machine):
    library = load_library("tensorrt-rtx")
    machine.fault = lambda _: library.logger.log(library.trt.ILogger.WARNING, "The GPU is throttled.")
    notes = pipeline(chain(), **KEEP).report.notes
    assert "TensorRT warned about the engine of p0: The GPU is throttled." in notes


def test_a_gpu_without_the_engines_format_does_not_condemn_them(pipeline, machine, monkeypatch):
    ampere = DEVICE.model_copy(update={"capability": "sm86"})
    monkeypatch.setattr("seamline.pipeline.job.find_device", lambda: ampere)
    report = pipeline(quantised("float8_e4m3fn"), min_partition_size=1).report
    assert (report.summary.engines, report.fallbacks, report.verification.engines_executed) == (1, (), False)
    assert any("built for sm89, sm120, sm121, and this machine has" in note for note in report.notes)


def test_engines_for_other_gpus_do_not_count_as_executed(pipeline, machine):
    report = pipeline(chain(), targets=["sm86"], **KEEP).report
    assert (report.verification.engines_executed, report.measurement) == (False, None)
    assert any("built for sm86, and this machine has Simulated GPU (sm89)" in note for note in report.notes)

    verification = pipeline(chain(), targets=["sm86", "sm89"], **KEEP).report.verification
    assert not verification.engines_executed
    assert verification.detail.endswith(
        "the GPU for sm89, the engines match too. These engines were built but not executed: those for sm86."
    )


def test_a_slower_partition_is_handed_back_unless_the_user_chose_what_to_keep(pipeline, machine):
    graph = CHAIN.replace("n, 8", "512, 512")
    model = parse(graph, w=noise(512, 512) / 23)
    machine.speedup = lambda program: 0.5 if program.inputs[0].name == "c" else 3.0
    result = pipeline(model, exclude_ops=["Sin"])
    assert result.reasons == {"sin": "excluded", "neg": "slower", "again": "slower"}
    assert [part.measurement is not None for part in result.report.partitions] == [True, False]
    assert result.report.verification.engines_executed
    assert pipeline(model, exclude_ops=["Sin"], min_partition_size=1).reasons == {"sin": "excluded"}


@pytest.mark.parametrize(("gain", "outcome"), [(0, "passed"), (1, "inconclusive")])
def test_random_numbers_are_compared_only_where_the_inputs_silence_them(pipeline, machine, gain, outcome):
    graph = """g(float[8] x, float[1] gain) => (float[8] y, float[8] z) {
        r = RandomNormalLike(x)  s = Mul(r, gain)  y = Add(x, s)  z = Neg(x) }"""
    samples = [{"x": noise(8), "gain": gain + 0 * noise(1)}]
    report = pipeline(graph, samples=samples, min_partition_size=1).report
    assert (report.summary.engines, report.fallbacks, report.verification.engines_executed) == (1, (), True)
    assert {each.tensor: each.outcome for each in report.verification.outputs} == {
        "y": outcome,
        "z": "passed",
    }


def test_a_node_that_is_wrong_on_the_gpu_only_in_half_precision_stays_in_fp32(pipeline, machine):
    def wrong_in_half(graph):
        typed = onnx.shape_inference.infer_shapes(onnx.helper.make_model(graph)).graph
        halves = {each.name for each in typed.value_info if each.type.tensor_type.elem_type == 10}
        if any(node.op_type == "Sin" and node.output[0] in halves for node in graph.node):
            sin_as_cos(graph)

    machine.fault = wrong_in_half
    report = pipeline(chain(), precision="fp16", samples=[{"x": noise(2, 8) / 4}], **KEEP).report
    (repair,) = report.repairs
    assert (repair.fault, repair.action, repair.nodes) == ("wrong_results", "raise_precision", ("sin",))
    assert (report.precision.achieved, report.fallbacks, report.verification.outcome) == (
        "mixed",
        (),
        "passed",
    )


@pytest.mark.parametrize(("step", "is_repaired"), [(1e-7, False), (1e-2, True)])
def test_an_engine_may_give_tied_boxes_in_another_order(pipeline, machine, step, is_repaired):
    def favour_later_boxes(graph):
        for each in graph.initializer:
            if each.name == "bias":
                each.CopyFrom(onnx.numpy_helper.from_array(np.arange(8, dtype=np.float32) * step, "bias"))

    machine.fault = favour_later_boxes
    text = """g (float[8] x, float[8,4] all) => (float[4] scores, float[4,4] boxes) <int64[1] k = {4}> {
        biased = Add(x, bias)  scores, places = TopK(biased, k)  boxes = Gather(all, places) }"""
    sample = {"x": np.float32([0.75, 0.5, 0.5, 0.5, 0.125, 0.125, 0, 0]), "all": noise(8, 4)}
    report = pipeline(
        parse(text, bias=np.full(8, 1e-9, np.float32)), samples=[sample], min_partition_size=1
    ).report
    assert (report.verification.outcome, bool(report.repairs)) == ("passed", is_repaired)


def test_a_fault_between_two_distant_nodes_leaves_those_between_in_half_precision(pipeline, machine):
    def wrong_with_both_in_half(graph):
        typed = onnx.shape_inference.infer_shapes(onnx.helper.make_model(graph)).graph
        halves = {each.name for each in typed.value_info if each.type.tensor_type.elem_type == 10}
        if {"Sin", "Tanh"} <= {node.op_type for node in graph.node if node.output[0] in halves}:
            sin_as_cos(graph)

    machine.fault = wrong_with_both_in_half
    middle = " ".join(f"t{at + 1} = Neg(t{at})" for at in range(12))
    text = f"g (float[n,8] x) => (float[n,8] y) {{ [first] t0 = Sin(x) {middle} [last] y = Tanh(t12) }}"
    report = pipeline(text, precision="fp16", samples=[{"x": noise(2, 8) / 4}], **KEEP).report
    reasons = [each.reason for each in report.precision.kept_fp32]
    assert (
        reasons
        == ["The backend gives wrong results for the nodes from 'first' to 'last' together in FP16."] * 8
    )
    assert (report.fallbacks, report.verification.outcome) == ((), "passed")


def test_half_precision_that_is_wrong_only_as_a_whole_gives_way_to_fp32(pipeline, machine):
    wholes = []

    def first_whole_is_wrong(graph):
        wholes.append(graph.name == "whole")
        if wholes[-1] and sum(wholes) == 1:
            sin_as_cos(graph)

    machine.fault = first_whole_is_wrong
    report = pipeline(chain(), precision="fp16", exclude_ops=["Neg"], **KEEP).report
    assert (report.failure, report.precision.achieved, report.verification.engines_executed) == (
        None,
        "fp32",
        True,
    )


@pytest.mark.gpu
@pytest.mark.skipif(find_device() is None, reason="needs an NVIDIA GPU")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_real_gpu_executes_and_times_a_cut_model(pipeline, precision):
    settings = rigs.real().settings
    options = {"backend": settings["edition"].name, "targets": settings["targets"], "precision": precision}
    report = pipeline(chain(), exclude_ops=["Sin"], **options, **KEEP).report
    assert (report.verification.outcome, report.verification.engines_executed) == ("passed", True), (
        report.notes
    )
    assert (report.summary.engines, report.repairs, report.measurement.device) == (2, (), find_device())


@pytest.mark.skipif(find_device() is not None, reason="needs a machine without a GPU")
def test_the_gpus_process_reports_that_it_finds_no_gpu(tmp_path):
    request = GpuRequest(target=None, inputs={}, outputs={}, work={"items": []})
    assert "only on a GPU" in local.LocalGpu(PipelineConfig(), tmp_path).call(request).error


def test_timings_pass_between_like_builds_only(tmp_path):
    stored, found = {}, []

    class Cache:
        def get(self, key, into):
            return key in stored and into.write_text(stored[key])

        def put(self, key, source):
            stored[key] = source.read_text()

    class Builder:
        def build(self, requests):
            path = requests[0].timing_cache
            found.append(path and (path.read_text() if path.exists() else ""))
            if path:
                path.write_text(found[-1] + "t")
            return [BuildResult()]

    jobs = [("tensorrt", "sm80")] * 3 + [("tensorrt", "sm86"), ("tensorrt-rtx", "sm80")]
    for number, (backend, target) in enumerate(jobs):
        (folder := tmp_path / str(number)).mkdir()
        request = BuildRequest(backend=backend, onnx=folder / "m", engine=folder / "e", targets=(target,))
        TimingBuilder(Builder(), Cache(), folder).build([request])
    assert found == ["", "t", "tt", "", None]


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_quantised_engine_may_round_otherwise_but_not_be_wrong(pipeline, machine, is_wrong):
    def fault(graph):
        """Other steps for the activations; or, where there is a Tanh, another function."""
        scales = {node.input[1] for node in graph.node if node.op_type == "QuantizeLinear"}
        for scale in (each for each in graph.initializer if each.name in scales):
            array = onnx.numpy_helper.to_array(scale)
            scale.raw_data = (array * array.dtype.type(1.03)).tobytes()
        for node in graph.node if is_wrong else ():
            node.op_type = node.op_type.replace("Tanh", "Sigmoid")

    machine.fault = fault
    result = pipeline(perceptron(), samples=rows(4), precision="fp8", min_partition_size=1)
    report = result.report
    assert (report.verification.outcome, report.verification.level) == ("passed", "engine")
    assert [(each.op_type, each.reason) for each in report.fallbacks] == [
        ("Tanh", "wrong_results")
    ] * is_wrong
    assert len(report.precision.quantisation.layers) == 4


def test_on_a_gpu_the_fastest_candidate_is_chosen(pipeline, machine):
    machine.latency = iter([5.0, 5.0, 2.0, 2.0, 3.0, 3.0]).__next__
    candidates = [{}, {"tf32": True}, {"precision": "fp16"}]
    result = pipeline(perceptron(), samples=rows(2), candidates=candidates, min_partition_size=1)
    report = result.report
    assert [each.latency_ms for each in report.candidates] == [5, 2, 3]
    assert (report.choice.candidate, report.choice.measured, report.precision.tf32) == (1, True, True)
    assert "Latency in ms" in (result.output / "report.html").read_text()
