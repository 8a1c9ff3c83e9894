"""Extreme operands, whose products saturate without VNNI. Any other CPU is taken for one that lacks it."""

import numpy as np
import onnx
import onnxruntime
import pytest

from seamline.runtime import saturation
from seamline.runtime.host import HostSession

LEVELS = onnxruntime.GraphOptimizationLevel
HEAD = '<ir_version: 10, opset_import: ["": {}, "com.microsoft": 1, "local": 1]> '
QLINEAR = "(x, one, xz, w, one, wz, step, xz)"
MATRICES = {
    "MatMulInteger": ("int32", "y = MatMulInteger(x, w)"),
    "computed weight": ("int32", "v = Identity(w) y = MatMulInteger(x, v, xz, wz)"),
    "QGemm": ("float", "y = com.microsoft.QGemm(x, one, xz, w, one, wz)"),
    "MatMulIntegerToFloat": ("float", "y = com.microsoft.MatMulIntegerToFloat(x, w, one, one)"),
    "DynamicQuantizeMatMul": (
        "float",
        "f = Cast<to=1>(x) y = com.microsoft.DynamicQuantizeMatMul(f, w, one)",
    ),
    "Q/DQ": (
        "float",
        """f = Cast<to=1>(x) q = QuantizeLinear(f, one, xz) a = DequantizeLinear(q, one, xz)
        b = DequantizeLinear(w, one, wz) y = MatMul(a, b)""",
    ),
    "in a branch": (
        "int32",
        """c = Cast<to=9>(one) y = If(c) <then_branch = t () => (int32[8,32] p) { p = MatMulInteger(x, w) },
        else_branch = e () => (int32[8,32] q) { q = MatMulInteger(x, w) }>""",
    ),
    "beside a function's default": (
        "float",
        "p = MatMulInteger(x, w) f = Cast<to=1>(p) n = Neg(f) y = local.flip(n) } "
        '<domain: "local", opset_import: ["": 18]> '
        "flip <slope: float = -1.0> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a)",
    ),
    "in a function": (
        "int32",
        'y = local.product(x, w) } <domain: "local", opset_import: ["": 18]> '
        "product (a, b) => (c) { c = MatMulInteger(a, b)",
    ),
}


@pytest.fixture(
    autouse=True, params=[LEVELS.ORT_DISABLE_ALL, LEVELS.ORT_ENABLE_ALL], ids=["plain", "optimised"]
)
def run(request, monkeypatch, tmp_path):
    monkeypatch.setattr(saturation, "cpu_saturates", lambda: True)

    def run(result, body, x, opset=18, **weights):
        given = "float" if x.dtype == np.float32 else x.dtype.name
        output = f"{result}[{','.join('?' * x.ndim)}]"
        text = f"m ({given}{list(x.shape)} x) => ({output} y) {{ {body} }}"
        model = onnx.parser.parse_model(HEAD.format(opset) + text)
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(w), n) for n, w in weights.items()
        )
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = request.param
        return HostSession(tmp_path / "m.onnx", options=options).run({"x": x})["y"]

    return run


def extremes(x_type, w_type, x_shape=(8, 64), w_shape=(64, 32)):
    """The input, the constants, and each sum of products, which is 100 steps."""
    x, w = np.full(x_shape, np.iinfo(x_type).max, x_type), np.full(w_shape, np.iinfo(w_type).max, w_type)
    total = 64 * np.iinfo(x_type).max * np.iinfo(w_type).max
    scales = {"one": np.float32(1), "step": np.float32(total / 100)}
    return x, {"w": w, "xz": x_type(0), "wz": w_type(0), **scales}, total


@pytest.mark.parametrize("x_type", [np.uint8, np.int8])
@pytest.mark.parametrize("name", MATRICES)
def test_a_product_of_matrices_is_exact(run, name, x_type):
    x, constants, total = extremes(x_type, np.int8)
    np.testing.assert_allclose(run(*MATRICES[name], x, **constants), total, rtol=1e-6)


@pytest.mark.parametrize("opset", [18, 21])
@pytest.mark.parametrize("x_type", [np.uint8, np.int8])
def test_so_is_a_qlinear_one(run, x_type, opset):
    x, constants, _ = extremes(x_type, np.int8)
    assert (run(x.dtype.name, f"y = QLinearMatMul{QLINEAR}", x, opset, **constants) == 100).all()


@pytest.mark.parametrize(("x_type", "w_type"), [(np.uint8, np.int8), (np.int8, np.int8), (np.int8, np.uint8)])
def test_so_is_a_convolution(run, x_type, w_type):
    x, constants, total = extremes(x_type, w_type, (1, 64, 4, 4), (32, 64, 1, 1))
    assert (run("int32", "y = ConvInteger(x, w)", x, **constants) == total).all()
    if w_type == np.int8:
        assert (run(x.dtype.name, f"y = QLinearConv{QLINEAR}", x, **constants) == 100).all()


def test_negative_weights_and_a_zero_point_for_each_column_keep_their_meaning(run):
    random = np.random.default_rng(0)
    x, w = random.integers(0, 256, (8, 64), np.uint8), random.integers(-128, 128, (64, 32), np.int8)
    zeros = random.integers(-128, 128, 32, np.int8)
    actual = run("int32", "y = MatMulInteger(x, w, xz, wz)", x, w=w, xz=np.uint8(3), wz=zeros)
    np.testing.assert_array_equal(actual, (np.int32(x) - 3) @ (np.int32(w) - zeros))


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        ('y = com.microsoft.QAttention<num_heads=2>(q, w, b, s, s, "", z, wz)', {"w": (64, 192)}),
        (
            'o = com.microsoft.DynamicQuantizeLSTM<hidden_size=16>(x, w, r, "","","","","", v, wv, v, wv) '
            "y = Squeeze(o, axis)",
            {"w": (1, 64, 64), "r": (1, 16, 64)},
        ),
    ],
    ids=["QAttention", "DynamicQuantizeLSTM"],
)
def test_a_fused_operator_gives_what_it_does_with_unsigned_weights(run, body, shapes):
    random = np.random.default_rng(0)
    x, body = random.random((2, 4, 64), np.float32), f"q, unused, z = DynamicQuantizeLinear(x) {body}"
    signed = {name: random.choice(np.int8([-127, 127]), shape) for name, shape in shapes.items()}
    signed |= {"wz": np.int8(0), "wv": np.int8([0])}
    unsigned = {name: np.uint8(np.int32(array) + 128) for name, array in signed.items()}
    rest = {
        "b": np.zeros(192, np.float32),
        "s": np.float32(1e-3),
        "v": np.float32([1e-3]),
        "axis": np.int64([1]),
    }
    actual, expected = (run("float", body, x, **weights, **rest) for weights in (signed, unsigned))
    np.testing.assert_array_equal(actual, expected)
