"""TensorRT's limits hold at every size of every profile."""

import numpy as np
import pytest

from seamline.backends.tensorrt import support
from tests.pipeline.harness import noise, parse

KEEP = {"min_partition_size": 1, "targets": ["sm89"]}
BEST = "n = Shape(scores) k = Min(n, most) y, i = TopK(scores, k)"
IN_A_BRANCH = f"""y = If(c) <else_branch = no () => (float[?] r) {{ r = Neg(scores) }},
    then_branch = yes () => (float[?] p) {{ {BEST.replace("y, i", "p, i")} }}>"""


def best(most, nodes=BEST):
    text = f"g(float[N,8] x, bool c) => (float[?] y) {{ scores = MatMul(x, w) {nodes} }}"
    return parse(text, w=noise(8), most=np.int64([most]))


def moved(result):
    return {each.op_type: each.detail for each in result.report.fallbacks if each.reason == "unsupported"}


@pytest.mark.parametrize(("nodes", "operator"), [(BEST, "TopK"), (IN_A_BRANCH, "If")])
def test_a_k_beyond_the_limit_at_the_end_of_the_range_falls_back(pipeline, nodes, operator):
    result = pipeline(best(5000, nodes), dims={"N": [10, 100, 6000]}, split_data_dependent=False, **KEEP)
    assert "at most 3,840, and here that can be 5,000" in moved(result)[operator]
    assert (result.report.summary.engines, result.report.repairs) == (1, ())
    result.check({"x": noise(6000, 8), "c": np.array(True)})


@pytest.mark.parametrize(
    ("most", "longest", "profiles", "expected"),
    [(3840, 6000, [], []), (3841, 6000, [], ["TopK"]), (5000, 3840, [], []), (5000, 200, [4000], ["TopK"])],
)
def test_the_limit_on_k_is_exact_and_holds_for_each_profile(pipeline, most, longest, profiles, expected):
    others = [{"dims": {"N": size}} for size in profiles]
    result = pipeline(best(most), dims={"N": [10, 100, longest]}, profiles=others, **KEEP)
    assert [each.op_type for each in result.report.fallbacks] == expected
    assert not any("TensorRT warned" in note for note in result.report.notes)


@pytest.mark.parametrize(
    ("size", "values", "falls_back"),
    [(5000, {}, True), (3000, {}, False), (5000, {"k": {"min": [1], "opt": [9], "max": [99]}}, False)],
)
def test_a_k_without_a_range_is_bounded_by_its_axis_alone(pipeline, size, values, falls_back):
    text = f"g(float[{size}] x, int64[1] k) => (float[?] y) {{ y, i = TopK(x, k) }}"
    assert ("TopK" in moved(pipeline(text, kind="plan", values=values, **KEEP))) == falls_back


def test_the_builders_own_warning_moves_a_node_whose_limit_is_not_listed(pipeline, monkeypatch):
    monkeypatch.setattr(support, "beyond_limits", lambda *_: None)
    report = pipeline(best(5000), dims={"N": [10, 100, 6000]}, **KEEP).report
    (repair,) = report.repairs
    assert "K exceeds the maximum value allowed (3840)" in repair.error
    assert {each.op_type: each.reason for each in report.fallbacks}["TopK"] == "build_failed"


@pytest.mark.parametrize(("longest", "expected"), [(46_340, set()), (46_341, {"MatMul", "ReduceSum"})])
def test_an_inner_tensor_has_fewer_than_2_to_the_31_elements(pipeline, longest, expected):
    text = (
        "g(float[N,8] x) => (float[1,1] y) { t = Transpose(x) square = MatMul(x, t) y = ReduceSum(square) }"
    )
    assert moved(pipeline(text, kind="plan", dims={"N": [1, 8, longest]}, **KEEP)).keys() == expected


def test_a_volume_is_judged_within_each_profile(pipeline):
    wide = {"dims": {"A": 2, "B": 2**20}}
    text = "g(float[A,B] x) => (float[A,B] y) { y = Neg(x) }"
    assert not moved(pipeline(text, kind="plan", dims={"A": 2**20, "B": 2}, profiles=[wide], **KEEP))


@pytest.mark.parametrize(("boxes", "falls_back"), [(2500, False), (2501, True)])
def test_suppression_weighs_every_box(pipeline, boxes, falls_back):
    text = "g(float[1,N,4] b, float[1,2,N] s) => (int64[?,3] y) { y = NonMaxSuppression(b, s) }"
    result = pipeline(text, kind="plan", dims={"N": [1, 8, boxes]}, split_data_dependent=False, **KEEP)
    assert bool(moved(result)) == falls_back
