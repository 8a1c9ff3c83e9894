import logging

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization

from seamline.errors import InvalidOptionsError
from seamline.report.headline import facts
from seamline.report.html import render_html
from tests.pipeline.harness import noise, parse

QDQ, OPERATORS = quantization.QuantFormat.QDQ, quantization.QuantFormat.QOperator
INT8, UINT8 = quantization.QuantType.QInt8, quantization.QuantType.QUInt8
SAMPLES = [{"x": noise(4, 4, 8, 8, seed=seed)} for seed in range(3)]
WHOLE = {"samples": SAMPLES, "min_partition_size": 1}
NETWORK = """m (float[4,4,8,8] x) => (float[4,32] y) {
    a = Conv<pads=[1,1,1,1]>(x, w1, b1)  r = Relu(a)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
    c = Conv<pads=[1,1,1,1]>(p, w2, b1)  s = Add(c, p)  t = Relu(s)  f = Flatten(t)  m = MatMul(f, w3)
    y = Gemm<transB=1>(m, w4, b4) }"""
WEIGHTS = {
    "w1": (16, 4, 3, 3),
    "b1": (16,),
    "w2": (16, 16, 3, 3),
    "w3": (256, 32),
    "w4": (32, 32),
    "b4": (32,),
}


@pytest.fixture
def quantised(tmp_path, caplog):
    """The network as ONNX Runtime's quantiser leaves it: statically, or with no form dynamically."""

    class Reader(quantization.CalibrationDataReader):
        def __init__(self):
            self.left = iter(SAMPLES)

        def get_next(self):
            return next(self.left, None)

    def make(form=None, dtype=INT8, *, symmetric=False, opset=18):
        caplog.set_level(logging.ERROR)
        source, path = tmp_path / "float.onnx", tmp_path / "quantised.onnx"
        onnx.save(parse(NETWORK, opset, **{name: noise(*dims) / 8 for name, dims in WEIGHTS.items()}), source)
        if form is None:
            quantization.quantize_dynamic(source, path, weight_type=dtype, per_channel=dtype == INT8)
        else:
            extra = {"ActivationSymmetric": symmetric}
            quantization.quantize_static(
                source, path, Reader(), form, per_channel=True, activation_type=dtype, extra_options=extra
            )
        return path

    return make


def assert_one_sound_engine(report):
    assert (report.summary.engines, report.fallbacks, report.repairs) == (1, (), ())
    assert report.verification.outcome == "passed"
    assert report.verification.accuracy[0].cosine > 0.998


@pytest.mark.parametrize(
    ("form", "dtype", "opset"),
    [(QDQ, INT8, 18), (QDQ, UINT8, 18), (OPERATORS, INT8, 18), (OPERATORS, UINT8, 12)],
)
def test_a_symmetric_model_is_one_int8_engine_and_is_reported_as_one(pipeline, quantised, form, dtype, opset):
    report = pipeline(quantised(form, dtype, symmetric=True, opset=opset), **WHOLE).report
    assert_one_sound_engine(report)
    assert (report.precision.achieved, report.summary.advice) == ("int8", ())
    assert report.precision.flop_shares["int8"] > 0.98
    (fact,) = (each for each in facts(report) if each.label == "Precision")
    assert "% int8" in fact.note
    assert "% int8, " in render_html(report)


@pytest.mark.parametrize(("form", "dtype"), [(QDQ, INT8), (OPERATORS, UINT8), (None, INT8), (None, UINT8)])
def test_another_model_is_advised_to_dequantize_and_is_then_one_engine(pipeline, quantised, form, dtype):
    model = quantised(form, dtype)
    plan = pipeline(model, kind="plan").report
    assert not plan.summary.worth_compiling
    assert "--dequantize" in plan.summary.advice[0]
    assert plan.precision.achieved == "int8"
    assert pipeline(model, samples=SAMPLES).report.verification.outcome == "passed", "as it is"
    assert "float_bias" not in {each.rule for each in plan.rewrites}
    report = pipeline(model, dequantize=True, **WHOLE).report
    assert_one_sound_engine(report)
    assert report.precision.flop_shares == {"fp32": 1}
    assert "dequantised" in {fact.note for fact in facts(report)}


@pytest.mark.parametrize(("precision", "least"), [("fp16", 0.99), ("int8", 0.5)])
def test_dequantize_goes_with_a_lower_precision(pipeline, quantised, precision, least):
    """INT8 leaves out the first convolution, which has too few channels."""
    report = pipeline(quantised(QDQ), dequantize=True, precision=precision, **WHOLE).report
    assert_one_sound_engine(report)
    assert report.precision.flop_shares[precision] > least


def test_a_quantised_embedding_gives_floats(pipeline):
    text = """m (int32[2,4] ids) => (float[2,4,8] y) {
        e, mask = com.microsoft.QEmbedLayerNormalization(ids, "", table, table, "", row, row, "",
            s, s, "", s, s, z, z, "", z, z)
        y = Tanh(e) }"""
    table = np.random.default_rng(0).integers(0, 256, (4, 8), np.uint8)
    model = parse(text, table=table, row=table[0], s=np.float32(0.01), z=np.uint8(128))
    report = pipeline(model, samples=[{"ids": np.int32([[0, 1, 2, 3]] * 2)}], min_partition_size=1).report
    assert (report.verification.outcome, report.summary.engines) == ("passed", 1)


def test_dequantize_needs_rewrites(pipeline):
    with pytest.raises(InvalidOptionsError, match="rewrite is false"):
        pipeline("m (float[2] x) => (float[2] y) { y = Neg(x) }", dequantize=True, rewrite=False)


def test_fp16_lowers_the_floats_of_a_quantised_model_and_keeps_its_products_in_int8(pipeline, quantised):
    result = pipeline(quantised(QDQ, symmetric=True), precision="fp16", **WHOLE)
    assert_one_sound_engine(result.report)
    assert list(result.report.precision.flop_shares) == ["int8", "fp16"]
    graph = onnx.load(result.unpack() / result.report.partitions[0].onnx).graph
    makers = {name: node.op_type for node in graph.node for name in node.output}
    products = [node for node in graph.node if node.op_type in ("Conv", "MatMul", "Gemm")]
    assert {makers[name] for node in products for name in node.input[:2]} == {"DequantizeLinear"}


def test_a_scale_too_small_for_fp16_keeps_its_product_in_fp32(pipeline):
    text = """m (float[8,64] x) => (float[8,64] y) {
        w = DequantizeLinear<axis=1>(stored, scales)  [product] a = MatMul(x, w)  y = Tanh(a) }"""
    scales = np.float32([1e-3] * 63 + [1e-9])
    model = parse(text, 21, stored=(noise(64, 64) * 30).astype(np.int8), scales=scales)
    report = pipeline(model, precision="fp16", samples=[{"x": noise(8, 64)}], min_partition_size=1).report
    assert "product" in {each.node for each in report.precision.kept_fp32}
    assert list(report.precision.flop_shares) == ["int8_weights", "fp16"]


@pytest.mark.parametrize("excluded", ["Sin", "Cos", "DequantizeLinear"])
def test_no_cut_comes_between_a_dequantizelinear_and_its_readers(pipeline, excluded):
    text = """m (float[8,64] x) => (float[8,64] y) {
        a = MatMul(x, w)  q = QuantizeLinear(a, scale, zero)  d = DequantizeLinear(q, scale, zero)
        b = Sin(d)  c = MatMul(b, w)  r = QuantizeLinear(c, scale, zero)  e = DequantizeLinear(r, scale, zero)
        f = Cos(e)  g = Add(f, d)  y = MatMul(g, w) }"""
    model = parse(text, w=noise(64, 64) / 8, scale=np.float32(0.03), zero=np.int8(0))
    report = pipeline(model, exclude_ops=[excluded], min_partition_size=1).report
    assert (report.verification.outcome, report.repairs) == ("passed", ())
    assert report.summary.engines > 1
    assert not {"d", "e"} & {tensor.name for each in report.partitions for tensor in each.inputs}


@pytest.mark.parametrize("seed", range(12))
def test_nor_in_a_random_graph_that_two_backends_share(pipeline, seed):
    random, tensors, lines = np.random.default_rng(seed), ["x"], []
    for n in range(24):
        a, b = random.choice(tensors[-5:], 2)
        both = f"i{n} = QuantizeLinear({a}, scale, zero) [n{n}] t{n} = DequantizeLinear(i{n}, scale, zero)"
        others = [
            f"[n{n}] t{n} = {op}" for op in (f"Sin({a})", f"Cos({a})", f"Add({a}, {b})", f"Mul({a}, {b})")
        ]
        lines.append(random.choice([both, both, *others]))
        tensors.append(f"t{n}")
    text = f"m (float[8] x) => (float[8] y) {{ {' '.join(lines)} y = Sum({', '.join(tensors[::2])}, t23) }}"
    ops = ["Add", "Sin", *random.choice(["QuantizeLinear", "DequantizeLinear", "Mul", "Cos"], 2).tolist()]
    report = pipeline(
        parse(text, scale=np.float32(0.03), zero=np.int8(0)),
        kind="plan",
        backend=["op-list", "tensorrt-rtx"],
        backend_options={"op-list": {"ops": ops}},
        exclude_nodes=[f"n{n}" for n in random.choice(24, 3)],
        min_partition_size=int(random.integers(1, 4)),
    ).report
    dequantised = {f"t{n}" for n, line in enumerate(lines) if "Dequantize" in line}
    assert len(report.partitions) > 1
    assert not dequantised & {tensor.name for each in report.partitions for tensor in each.inputs}


@pytest.mark.parametrize(("target", "expected"), [("sm89", "int4_weights"), ("sm75", "fp16")])
def test_matmulnbits_in_an_old_opset_is_int4_where_the_target_has_that(pipeline, target, expected):
    text = """m (float[8,64] x) => (float[8,1,32] y) {
        a = com.microsoft.MatMulNBits<K=64, N=32, bits=4, block_size=32>(x, packed, scales)
        b = Unsqueeze<axes=[1]>(a)  y = Softmax<axis=1>(b) }"""
    packed = np.random.default_rng(0).integers(0, 256, (32, 2, 16), np.uint8)
    result = pipeline(
        parse(text, 11, packed=packed, scales=noise(64) / 50),
        targets=[target],
        precision="fp16",
        samples=[{"x": noise(8, 64)}],
    )
    report = result.report
    assert (report.summary.engines, report.fallbacks, report.verification.outcome) == (1, (), "passed")
    assert next(iter(report.precision.flop_shares)) == expected
    assert len(report.partitions[0].nodes) == 3


def test_an_fp8_model_is_reported_as_fp8(pipeline):
    text = """m (float[8,64] x) => (float[8,64] y) { q = QuantizeLinear(x, scale, zero)
        d = DequantizeLinear(q, scale, zero)  w = DequantizeLinear(stored, scale, zero)  y = MatMul(d, w) }"""
    fp8 = ml_dtypes.float8_e4m3fn
    model = parse(text, 21, stored=noise(64, 64).astype(fp8), scale=np.float32(0.1), zero=np.zeros((), fp8))
    precision = pipeline(model, kind="plan").report.precision
    assert (precision.achieved, precision.flop_shares) == ("fp8", {"fp8": 1})


def test_a_limit_that_the_uploads_own_rounding_noise_misses_is_inconclusive(pipeline):
    """An outlier makes the steps coarse. The tokens leave no input to nudge."""
    layer = """q{0}, s{0}, z{0} = DynamicQuantizeLinear(h{0})  i{0} = MatMulInteger(q{0}, w, z{0})
        f{0} = Cast<to=1>(i{0})  t{0} = Mul(s{0}, scale)  m{0} = Mul(f{0}, t{0})  h{1} = Add(m{0}, outlier)"""
    layers = " ".join(layer.format(n, n + 1) for n in range(8))
    text = f"m (int64[32] x) => (float[32,64] y) {{ h0 = Gather(table, x) {layers} y = Sub(h8, outlier) }}"
    w = (np.linalg.qr(noise(64, 64))[0] * 200).astype(np.int8)
    w[0] = 0
    outlier = np.float32([45] + [0] * 63)
    model = parse(text, w=w, scale=np.float32(1 / 200), outlier=outlier, table=noise(50, 64))
    given = {"dequantize": True, "samples": [{"x": np.arange(32)}]}
    report = pipeline(model, **given).report
    (accuracy,) = report.verification.accuracy
    assert accuracy.cosine < 0.99
    assert (report.verification.outcome, accuracy.outcome) == ("inconclusive", "inconclusive")
    assert "against itself" in report.verification.detail
    assert report.failure is None
    assert "bundle.zip" in report.artifact_bytes
    assert pipeline(model, accuracy={"min_cosine": 0.9}, **given).report.verification.outcome == "passed"
