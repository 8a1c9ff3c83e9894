"""A large feed-forward block runs on some rows at a time, and gives what the model as written does."""

import random

import numpy as np
import onnx_ir as ir
import pytest

from seamline.errors import ExecutionError
from seamline.graph.save import Scratch
from seamline.pipeline.cpu import sessions as module
from seamline.pipeline.cpu.feed_forward import ROWS, split_rows
from seamline.pipeline.cpu.sessions import CpuSessions
from seamline.schema.config import PipelineConfig
from tests.pipeline.harness import noise, parse

BETWEEN = [
    "a = Add(h, b) p = Relu(a)",
    "a = Add(b, h) e = Erf(a) p = Mul(a, e)",
    "c = Cast<to=10>(b) d = Cast<to=1>(c) a = Mul(h, d) r = Cast<to=10>(a) p = Cast<to=1>(r)",
    "k = Constant<value=float {2}>() p = Div(h, k)",
]


def block(between=BETWEEN[0], bias=(6,), weight=(4, 6), opset=18, inputs="float[] x", outputs="float[] y"):
    text = f"m ({inputs}) => ({outputs}) {{ h = MatMul(x, w) {between} y = MatMul(p, v) }}"
    weights = {"w": noise(*weight), "v": noise(6, 3, seed=1), "b": np.asarray(noise(*bias, seed=2))}
    return ir.from_proto(parse(text, opset, **weights))


@pytest.fixture
def sessions(tmp_path):
    return CpuSessions(Scratch(tmp_path), PipelineConfig(), 18)


@pytest.mark.parametrize("seed", range(12))
def test_any_ranks_and_sizes_give_the_same_result(sessions, seed):
    choose = random.Random(seed).choice
    form = BETWEEN[seed % 4], choose([(), (6,), (1, 6), (1, 1, 6), (1, 1, 1)]), (4, 6), choose([12, 18, 23])
    split = block(*form)
    assert split_rows(split)
    assert "MatMul" not in {node.op_type for node in split.graph}
    ours, theirs = sessions.open(split), sessions.open(block(*form))
    for leading in ((), (1,), (2, 3), (ROWS,), (ROWS + 1,), (3, ROWS - 1), (2, 1, 2 * ROWS + 3)):
        feeds = {"x": noise(*leading, 4)}
        expected = theirs.run(feeds)["y"]
        # Where the block rounds to FP16, a last bit can move a value by a step.
        atol = 1e-2 if "Cast" in form[0] else 1e-5
        np.testing.assert_allclose(ours.run(feeds)["y"], expected, atol=atol, strict=True)


@pytest.mark.parametrize("shape", [(0, 4), (2, 0, 4), (2, 0), (2, 8), ()])
def test_an_empty_or_unfit_input_fails_so_that_the_whole_block_is_run_instead(sessions, shape):
    split = block()
    assert split_rows(split)
    with pytest.raises(ExecutionError):
        sessions.open(split).run({"x": np.zeros(shape, np.float32)})


@pytest.mark.parametrize(
    "model",
    [
        block(bias=(5, 6)),
        block(weight=(2, 4, 6)),
        block("p = Mul(h, z)", inputs="float[] x, float[] z"),
        block(inputs="float[] x, float[] b"),
        block(outputs="float[] y, float[] p"),
        block("p = Softmax<axis=0>(h)"),
    ],
    ids=["a bias by row", "several weights", "an input", "a default", "hidden output", "rows are mixed"],
)
def test_what_differs_between_rows_is_left(model):
    assert not split_rows(model)


def test_a_job_with_large_scores_splits_the_blocks_of_both_sides(pipeline, monkeypatch):
    found = []
    monkeypatch.setattr(module, "split_rows", lambda model: found.append(split_rows(model)))
    text = """m (float[20,512,4] x) => (float[20,512,3] y) {
        k = Transpose<perm=[0,2,1]>(x) s = MatMul(x, k) p = Softmax(s) t = MatMul(p, x)
        h = MatMul(t, w) a = Add(h, b) r = Relu(a) y = MatMul(r, v) }"""
    model = parse(text, w=noise(4, 6), b=noise(6), v=noise(6, 3))
    verification = pipeline(model, min_partition_size=1).report.verification
    assert (verification.outcome, verification.level, found) == ("passed", "network", [True, True])
