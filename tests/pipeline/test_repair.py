from pathlib import Path

import numpy as np
import onnx
import pytest

from seamline.backends import registry
from seamline.pipeline.build.local import LocalBuilder
from seamline.reuse.report import is_repeatable
from seamline.schema.config import PipelineConfig
from tests.pipeline.harness import Pipeline, noise, parse

OPS = ["Relu", "Neg", "Abs", "Sin", "Tanh", "Cos", "Sigmoid", "Sin", "Exp"]
CHAIN = "m (float[4] t0) => (float[4] t9) {{ {} }}".format(
    " ".join(f"[n{n}] t{n + 1} = {op}(t{n})" for n, op in enumerate(OPS))
)


@pytest.fixture
def faulty(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parent / "plugin")
    registry.available.cache_clear()

    def run(model=CHAIN, budget=None, seconds=600, precision="fp32", **faults):
        with LocalBuilder(PipelineConfig(build_seconds=seconds)) as builder:
            options = {"backend_options": faults, "min_partition_size": 1, "repair_budget": budget or {}}
            return Pipeline(builder, tmp_path)(model, backend="faulty", precision=precision, **options)

    yield run
    registry.available.cache_clear()


def ops_of(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize(("how", "fault"), [("error", "error"), ("crash", "crash"), ("memory", "memory")])
def test_only_the_node_at_fault_falls_back(faulty, how, fault):
    result = faulty(together=["Tanh"], how=how)
    assert result.reasons == {"n4": "build_failed"}
    assert result.report.summary.engines == 2
    (repair,) = result.report.repairs
    assert (repair.fault, repair.action, repair.nodes) == (fault, "fallback", ("n4",))
    assert ops_of(result.output / repair.reproducer) == ["Tanh"]
    result.check({"t0": noise(4)})


def test_a_build_that_runs_out_of_time_is_repaired(faulty):
    result = faulty(
        "m (float[4] x) => (float[4] y) { [slow] y = Tanh(x) }", together=["Tanh"], how="hang", seconds=2
    )
    assert [repair.fault for repair in result.report.repairs] == ["timeout"]
    assert result.reasons == {"slow": "build_failed"}


def test_like_nodes_at_fault_are_found_in_one_round(faulty):
    result = faulty(together=["Sin"])
    assert set(result.reasons) == {"n3", "n7"}
    assert len(result.report.repairs) == 1


def test_a_fault_in_a_combination_is_cut_and_nothing_falls_back(faulty):
    result = faulty(together=["Abs", "Cos"])
    (repair,) = result.report.repairs
    assert (repair.action, repair.nodes) == ("cut", ("n2", "n3", "n4", "n5"))
    assert (result.report.summary.engines, result.reasons) == (2, {})
    result.check({"t0": noise(4)})


def test_a_combination_that_fails_only_in_fp16_is_rewritten_everywhere_and_stays_in_fp16(faulty):
    steps = " ".join(f"m{n} = MatMul(t{n}, w) s{n} = Sub(m{n}, b) t{n + 1} = Tanh(s{n})" for n in range(3))
    model = parse(f"m (float[2,8] t0) => (float[2,8] t3) {{ {steps} }}", w=noise(8, 8) / 4, b=noise(8))
    report = faulty(model, precision="fp16", together=["Cast", "MatMul", "Sub"]).report
    assert [each.action for each in report.repairs] == ["rewrite"]
    assert (report.precision.achieved, report.precision.kept_fp32) == ("fp16", ())


def test_a_rule_that_mended_an_error_is_applied_to_the_next_partition_without_a_search(faulty):
    text = (
        "m (float[4] x) => (float[4] y) { a = Sin(x) b = Sub(a, x) c = Tanh(b) d = Cos(c) [s] y = Sub(d, x) }"
    )
    result = faulty(text, together=["Sub"], apart=["Tanh", "Cos"])
    first, second = result.report.repairs
    assert (first.action, first.reproducer) == ("rewrite", "reproducer-1.onnx")
    assert (second.action, second.nodes, second.builds, second.reproducer) == ("rewrite", ("s",), 0, None)
    assert (result.report.summary.engines, result.reasons) == (2, {})
    result.check({"x": noise(4)})


def test_a_partition_that_is_only_too_large_is_halved(faulty):
    result = faulty(most_nodes=5, how="memory")
    assert [len(nodes) for nodes in result.accelerated] == [4, 5]


def test_a_spent_budget_still_gives_a_correct_bundle(faulty):
    result = faulty(together=["Tanh"], budget={"builds": 1})
    assert set(result.reasons.values()) == {"repair_budget"}
    assert result.report.repairs[0].builds == 1
    result.check({"t0": noise(4)})


def test_a_builder_that_cannot_take_empty_tensors_gets_a_narrower_profile(faulty):
    result = faulty("m (float[4] x) => (int64[1,K] y) { i = NonZero(x) y = Neg(i) }", refuses_empty=True)
    assert [repair.action for repair in result.report.repairs] == ["narrow"]
    assert (result.profile("i").min, result.profile("i").max) == ((1, 1), (1, 4))


def test_a_backend_can_refuse_to_join_across_an_edge(faulty):
    assert [len(nodes) for nodes in faulty(apart=["Tanh", "Cos"]).accelerated] == [5, 4]


# TensorRT-RTX parses this and fails to build it, though it builds each half.
RESIZED_RECURRENCE = parse(
    """m (float[L,1,1] x) => (float[1,1,M] y) {
        [lstm] l = LSTM<hidden_size=1>(x, w, r) s = Squeeze(l, second) t = Transpose<perm=[1,2,0]>(s)
        [resize] y = Resize<mode="linear">(t, "", scales) }""",
    w=noise(1, 4, 1),
    r=noise(1, 4, 1, seed=1),
    second=[1],
    scales=np.float32([1, 1, 2]),
)


@pytest.mark.parametrize(("rewrite", "action", "engines"), [(True, "rewrite", 1), (False, "cut", 2)])
def test_a_real_builder_fault_is_rewritten_or_else_cut(pipeline, rewrite, action, engines):
    result = pipeline(RESIZED_RECURRENCE, dims={"L": [2, 4, 8]}, rewrite=rewrite, min_partition_size=1)
    assert [repair.action for repair in result.report.repairs] == [action]
    assert (result.report.summary.engines, result.reasons) == (engines, {})
    result.check({"x": noise(5, 1, 1)})


def test_a_spent_budget_in_half_precision_ends_though_the_opset_upgrade_renames_nodes(pipeline):
    model = parse(
        """m (float[L,1,1] x) => (float[1,1,M] y) {
            l = LSTM<hidden_size=1>(x, w, r) s = Squeeze<axes=[1]>(l) t = Transpose<perm=[1,2,0]>(s)
            y = Upsample<mode="linear">(t, scales) }""",
        opset=9,
        w=noise(1, 4, 1),
        r=noise(1, 4, 1, seed=1),
        scales=np.float32([1, 1, 2]),
    )
    options = {"dims": {"L": [2, 4, 8]}, "min_partition_size": 1, "repair_budget": {"builds": 0}}
    report = pipeline(model, precision="bf16", **options).report
    assert [(each.action, each.budget_spent) for each in report.repairs] == [
        ("raise_precision", True),
        ("fallback", True),
    ]


def test_a_result_that_a_spent_budget_left_in_fp32_says_so_and_is_not_reused(pipeline):
    text = "m (float[2,8] x) => (float[2,8] y) { a = MatMul(x, w) b = Celu(a) y = Relu(b) }"
    model = parse(text, opset=28, w=noise(8, 8))
    model.ir_version = 13
    report = pipeline(model, precision="fp16", min_partition_size=1, repair_budget={"builds": 0}).report
    assert (report.summary.engines, report.precision.achieved, is_repeatable(report)) == (1, "fp32", False)
    assert {each.reason[:28] for each in report.precision.kept_fp32} == {"The repair budget was spent."}


def test_a_node_that_crashes_the_real_parser_falls_back(pipeline):
    model = """m (float[1,2,8] x) => (float[1,2,8] y) {
        [a] a = Relu(x) [heads] y = com.microsoft.MultiHeadAttention<num_heads=2>(a, a, a) }"""
    result = pipeline(model, rewrite=False, min_partition_size=1)
    assert (result.accelerated, list(result.reasons)) == ([{"a"}], ["heads"])


def test_a_refusal_carries_the_parsers_own_reason(pipeline):
    result = pipeline(
        "m (float[3,3] x) => (float y) { [a] a = Relu(x) [det] y = Det(a) }", min_partition_size=1
    )
    (fallback,) = result.report.fallbacks
    assert (fallback.node, fallback.op_type, fallback.reason) == ("det", "Det", "unsupported")
    assert "Det" in fallback.detail
