"""The gate `no_regression_against` on a model's outputs."""

import numpy as np
import pytest

from seamline.pipeline.task import Baseline
from tests.pipeline.harness import noise, parse

GRAPH = """main (float[batch, 32] x) => (float[batch, 32] y) {
    a = MatMul(x, w)
    y = Add(a, bias)
}"""
W, BIAS = noise(32, 32) / 6, noise(32)
SAMPLES = [{"x": noise(2, 32)}, {"x": noise(4, 32)}]
OPTIONS = {"dims": {"batch": [1, 2, 4]}, "min_partition_size": 1}


@pytest.fixture
def gate(pipeline):
    first = pipeline(parse(GRAPH, w=W, bias=BIAS), **OPTIONS)

    def judge(w, *, graph=GRAPH, samples=SAMPLES, has_model=True, options=None, **regression):
        model = first.output / "partitioned.onnx" if has_model else None
        report = pipeline(
            parse(graph, w=w, bias=BIAS),
            samples=samples,
            baseline=Baseline(name="net@1", report=first.report, model=model),
            gates={"no_regression_against": "net@production", "regression": regression},
            **OPTIONS | (options or {}),
        ).report
        (result,) = report.gates
        return result.passed, result.detail

    return judge


def test_without_samples_only_constant_outputs_fail_and_limits_cannot_be_evaluated(gate):
    assert gate(0 * W, samples=None) == (
        False,
        "Against 'net@1': the output 'y' is unlike the baseline's: "
        "it is the same for every input, and the baseline's is not.",
    )
    passed, detail = gate(-W, samples=None)
    assert (passed, "Without samples" in detail) == (True, True)
    passed, detail = gate(W, samples=None, accuracy={"min_cosine": 0.9})
    assert (passed, "needs samples" in detail) == (False, True)


def test_the_limits_can_be_set_and_the_comparison_turned_off(gate):
    retrained = W + noise(32, 32, seed=1) / 20
    assert gate(retrained, options={"precision": "bf16"})[0]
    assert "the least allowed is a cosine of 0.999" in gate(retrained, accuracy={"min_cosine": 0.999})[1]
    assert gate(0 * W, compare_outputs=False)[0]


def test_one_sample_of_one_item_does_not_hide_zeroed_weights(gate):
    one = [{"x": noise(1, 32) / 4}]
    assert "the same for every input" in gate(0 * W, samples=one)[1]
    passed, detail = gate(W + noise(32, 32, seed=1) / 20, samples=one)
    assert (passed, "compared on 1 sample" in detail) == (True, True)


def test_a_baseline_without_its_model_fails_only_a_job_that_asks_for_the_comparison(gate):
    passed, detail = gate(W, has_model=False)
    assert (passed, "were not compared, since there is no partitioned.onnx" in detail) == (True, True)
    passed, detail = gate(W, has_model=False, compare_outputs=True)
    assert (passed, "no partitioned.onnx" in detail) == (False, True)


def test_renamed_tensors_are_named_and_a_new_output_is_no_regression(gate):
    assert "the input 'x' is gone" in gate(W, graph=GRAPH.replace("x", "z"), samples=[{"z": noise(2, 32)}])[1]
    assert "the output 'y' is gone" in gate(W, graph=GRAPH.replace("y", "z"))[1]
    wider = {"dims": {"batch": [1, 2, 8]}}
    graph = GRAPH.replace("32] y", "32] y, float[batch, 32] a")
    assert gate(W, graph=graph, samples=[{"x": np.tile(noise(4, 32), (2, 1))}], options=wider)[0]
