import itertools
import math
import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from seamline.pipeline.precision.magnitudes import magnitudes
from tests.graph.forms import parse
from tests.graph.running import session

N = 8
CONSTANTS = {
    "zero": np.float32(0),
    "one": np.float32(1),
    "two": np.float32(2),
    "six": np.float32(6),
    "root": np.float32(-0.5),
    "eps": np.float32(1e-6),
    "first": np.array([0]),
    "middle": np.array([1]),
    "last": np.array([-1]),
    "end": np.array([-N - 1]),
    "flat": np.array([-1, N]),
    "cube": np.array([N, N, N]),
    "pads": np.array([0, 0, 1, 0, 0, -1]),
    "order": np.array([3, 3, 0, 7, 1, 1, 1, 5]),
}
# Each makes Y from A and B, all of shape [N, N, N]. V, W and K are new weights of rank 1, 2 and 3.
STARTS = [
    "Y = Gather(W, ids)",
    "Y = Cast<to = 1>(bytes)",
    "Y = Tanh(A)",
    "Y = Sigmoid(A)",
    "Y = Clip(A, root, six)",
    "Y = Softmax(A)",
    "Y = Softmax<axis = 1>(A)",
    "Y = LayerNormalization(A, V, V2)",
    "Y = LayerNormalization<axis = 1>(A, W)",
    "Y = RMSNormalization(A, V)",
    "Y = InstanceNormalization(A, V, V2)",
    "Y = GroupNormalization<num_groups = 2>(A, V, V2)",
    "Y = LpNormalization(A)",
    "P = Pow(A, two) Q = ReduceMean(P, last) R = Add(Q, eps) S = Sqrt(R) Y = Div(A, S)",
    "P = Mul(A, A) Q = ReduceMean(P, middle) R = Add(eps, Q) S = Sqrt(R) T = Reciprocal(S) Y = Mul(T, A)",
    "P = Mul(A, A) Q = ReduceSum(P, last) R = Max(Q, eps) S = Pow(R, root) Y = Mul(A, S)",
    "P = ReduceL2(A, last) Q = Clip(P, eps) R = Expand(Q, cube) Y = Div(A, R)",
    "P = ReduceSumSquare(A, last) Q = Add(P, eps) R = Sqrt(Q) S = Div(one, R) Y = Mul(A, S)",
]
STEPS = [
    *(f"Y = {op}(A)" for op in ("Relu", "Neg", "Abs", "Gelu", "Mish", "HardSwish", "Ceil", "Softplus")),
    *(f"Y = {op}(A, {b})" for op in ("Add", "Sub", "Mul", "Max", "Min", "MatMul") for b in "ABW"),
    *(f"Y = {op}(A, V)" for op in ("Add", "Mul", "Div")),
    *(f"P = {op}(A, last) Y = Add(P, B)" for op in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2")),
    "P = ReduceMax(A, last) Q = Expand(P, cube) Y = MatMul(Q, W)",
    "P = ReduceMax(A, last) Q = Softmax(P) R = Mul(Q, V) Y = MatMul(R, B)",
    "P = ReduceMax(A, last) Q = LayerNormalization(P, one) R = Add(Q, B) Y = MatMul(R, W)",
    "P = Softmax(B) Y = MatMul(P, A)",
    "P = Softmax<axis = 1>(B) Y = MatMul(P, A)",
    "P = Softmax(B) Q = Greater(B, zero) R = Where(Q, P, one) Y = MatMul(R, A)",
    "P = Greater(A, B) Y = Where(P, A, B)",
    "Y = MatMul(W, A)",
    "P = Transpose(W) Y = MatMul(A, P)",
    "P = Reshape(A, flat) Q = Gemm<transB = 1, alpha = 3.0, beta = -2.0>(P, W, V) Y = Reshape(Q, cube)",
    "P = ReduceMax<keepdims = 0>(A, first) Q = Gemm<transA = 1>(P, W) Y = Expand(Q, cube)",
    "Y = LeakyRelu<alpha = 3.0>(A)",
    "Y = Elu<alpha = 2.0>(A)",
    "Y = Pow(A, two)",
    "P = Abs(A) Y = Sqrt(P)",
    "Y = Clip(A, six)",
    "Y = Transpose<perm = [1, 0, 2]>(A)",
    "Y = Transpose<perm = [0, 2, 1]>(A)",
    "Y = Gather<axis = 1>(A, order)",
    "Y = Gather<axis = -1>(A, order)",
    "Y = Slice(A, last, end, last, last)",
    "Y = Pad(A, pads, six)",
    "P, Q = Split<axis = 2, num_outputs = 2>(A) Y = Concat<axis = 2>(Q, P)",
    "Y = Conv<pads = [1, 1]>(A, K, V)",
    "Y = ConvTranspose<pads = [1, 1]>(A, K)",
    "Y = AveragePool<kernel_shape = [3], pads = [1, 1]>(A)",
    "P = Abs(V) Y = BatchNormalization(A, V, V2, V, P)",
    "P = Abs(V) Q = Add(P, eps) Y = Div(A, Q)",
]
# Like a normalisation, but with no bound.
LOOKALIKES = [
    "P = Pow(B, two) Q = ReduceMean(P, last) R = Sqrt(Q) Y = Div(A, R)",
    "P = Pow(A, two) Q = ReduceMean(P, last) R = Sqrt(Q) Y = Mul(A, R)",
    "P = Pow(A, two) Q = ReduceMean(P, last) Y = Div(A, Q)",
    "P = Pow(A, two) Q = ReduceMean(P, last) R = Add(Q, root) S = Sqrt(R) Y = Div(A, S)",
    "P = Pow(A, two) Q = ReduceMean<keepdims = 0>(P, last) R = Sqrt(Q) Y = Div(A, R)",
    "P = ReduceL2(A, last) Q = Clip(P, eps, six) Y = Div(A, Q)",
    "P = ReduceL2(A, last) Q = Reciprocal(P) R = Add(Q, one) Y = Mul(A, R)",
]
INPUTS = f"float[{N},{N},{N}] x, float[{N},{N},{N}] z, int64[{N},{N}] ids, uint8[{N},{N},{N}] bytes"


def model_of(steps, random):
    """Each step reads the one before it as A, and some earlier result as B. Every tensor is an output."""
    lines, weights, made = [], dict(CONSTANTS), ["z", "x"]
    for number, step in enumerate(steps):
        names = {name: f"{name}_{number}" for name in ("V", "V2", *"WKPQRSTY")}
        names |= {"A": made[-1], "B": made[random.integers(2, len(made))] if number else "z"}
        lines.append(onnx_names(step, names))
        for name, shape in {"V": (N,), "V2": (N,), "W": (N, N), "K": (N, N, 3)}.items():
            # Weights of one sign bring the values nearest to the bound.
            weight = random.normal(random.choice([0, 3]), 1, shape) * random.lognormal(0, 1, shape[-1])
            weights[names[name]] = weight.astype(np.float32)
        made.append(names["Y"])
    model = parse(f"g ({INPUTS}) => () {{ {' '.join(lines)} }}", opset=23, ir_version=11, **weights)
    model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    known = {value.name: value for value in model.graph.value_info}
    for name in (name for node in model.graph.node for name in node.output):
        cube = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [N] * 3)
        model.graph.output.append(cube if name.startswith("Y") else known.get(name, cube))
    model.graph.ClearField("value_info")
    return model


def onnx_names(step, names):
    return re.sub(r"\b[A-Z]2?\b", lambda match: names[match[0]], step)


def hard_inputs(random):
    shape = (N, N, N)
    forms = [
        lambda: random.normal(size=shape),
        lambda: random.choice([-1, 1], shape),
        lambda: np.ones(shape) + random.normal(size=shape) / 100,
        lambda: random.normal(size=shape) * (random.random(shape) < 0.1),
        lambda: np.eye(1, N**3, random.integers(N**3)).reshape(shape),
    ]
    for form, scale in itertools.product(forms, (1e-2, 1, 255, 1e6)):
        yield {
            "x": np.float32(form() * scale),
            "z": np.float32(form() * scale),
            "ids": random.integers(-N, N, (N, N)),
            "bytes": random.choice(np.uint8([0, 255, 255]), shape),
        }


def checked_bounds(model, random):
    """The bounds, once ONNX Runtime has stayed within them."""
    bounds, running = magnitudes(ir.from_proto(model).graph), session(model.SerializeToString())
    for feeds in hard_inputs(random):
        for output, found in zip(model.graph.output, running.run(None, feeds), strict=True):
            if output.name in bounds:
                beyond = np.abs(found) > bounds[output.name].peaks * 1.01
                assert not (beyond & np.isfinite(found)).any(), onnx.printer.to_text(model.graph)[-2000:]
    return bounds


@pytest.mark.parametrize("start", STARTS)
def test_a_bound_starts_at_a_table_a_normalisation_or_a_saturating_function(start):
    random = np.random.default_rng(0)
    bounds = checked_bounds(model_of([start, "Y = MatMul(A, W)"], random), random)
    assert math.isfinite(bounds["Y_1"].peak)


@pytest.mark.parametrize("step", LOOKALIKES)
def test_what_only_looks_like_a_normalisation_has_no_bound(step):
    assert "Y_0" not in magnitudes(ir.from_proto(model_of([step], np.random.default_rng(0))).graph)


@pytest.mark.parametrize("seed", range(len(STEPS)))
def test_the_bounds_of_random_graphs_hold_on_hard_inputs(seed):
    random = np.random.default_rng(seed)
    for _ in range(4):
        steps = [random.choice(STARTS), STEPS[seed], *random.choice([*STEPS, *STARTS, *LOOKALIKES], 5)]
        assert "Y_0" in checked_bounds(model_of(steps, random), random)


def test_the_bound_after_a_normalisation_and_a_product_is_one_that_an_input_reaches():
    weight = np.random.default_rng(0).normal(size=(512, 4)).astype(np.float32)
    text = "g (float[4,512] x) => (float[4,4] y) { n = RMSNormalization(x, gain)  y = MatMul(n, w) }"
    model = parse(text, opset=23, ir_version=11, w=weight, gain=np.ones(512, np.float32))
    bound = magnitudes(ir.from_proto(onnx.shape_inference.infer_shapes(model)).graph)["y"]
    (reached,) = session(model.SerializeToString()).run(None, {"x": weight.T.copy()})
    np.testing.assert_allclose(bound.peaks, reached.diagonal(), rtol=1e-3)
