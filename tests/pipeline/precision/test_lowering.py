import math
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from seamline.backends.tensorrt.compile import compile_engine
from seamline.graph.save import save
from seamline.pipeline.precision.evidence import SAMPLE_MARGIN, Evidence, RangeCase
from seamline.pipeline.precision.lowering import lower
from seamline.schema.build import BuildRequest
from tests.graph.forms import parse
from tests.graph.running import session

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 64)).astype(np.float32)
W = (RNG.normal(size=(64, 64)) / 8).astype(np.float32)
X_TO_Y = "g (float[2,64] x) => (float[2,64] y)"
DENSE = f"{X_TO_Y} {{ [dense] a = MatMul(x, w)  [relu] y = Relu(a) }}"
HALF = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
BOTH = pytest.mark.parametrize("precision", HALF)


class Session:
    """Stock ONNX Runtime, with all its optimisations on."""

    def __init__(self, model):
        self._session = session(model)

    def run(self, feeds):
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(None, feeds), strict=True))


def partition(text, **more):
    return ir.from_proto(onnx.shape_inference.infer_shapes(parse(text, **more)))


def error(found, expected):
    return max(
        np.abs(found[name].astype(float) - value).max() / max(np.abs(value).max(), 1e-30)
        for name, value in expected.items()
    )


def interface(model):
    return [(value.name, value.type, value.shape) for value in (*model.graph.inputs, *model.graph.outputs)]


def sampled(*cases):
    return Evidence([RangeCase(feeds, SAMPLE_MARGIN) for feeds in cases], {}, has_samples=bool(cases))


def lowered(model, precision="fp16", cases=({"x": X},), tolerance=0.05, **more):
    """Also checks what must hold for every result."""
    before = ir.to_proto(model)
    expected = [Session(model).run(case) for case in cases]
    made, kept = lower(
        model,
        precision,
        sampled(*cases),
        lambda at, found: error(found, expected[at]) / tolerance,
        Session,
        {},
        **more,
    )
    models = {name: getattr(made, name, model) for name in ("model", "runnable", "emulated")}
    result = SimpleNamespace(**models, kept=kept, reduced=made.nodes if made else set())
    assert ir.to_proto(model) == before
    for made in (result.model, result.runnable, result.emulated):
        onnx.checker.check_model(ir.to_proto(made), full_check=True)
        assert interface(made) == interface(model)
    for case, outputs in zip(cases, expected, strict=True):
        assert error(Session(result.emulated).run(case), outputs) <= tolerance
        assert error(Session(result.runnable).run(case), outputs) <= tolerance
    assert not result.reduced & result.kept.keys()
    return result


@pytest.fixture
def engine_bytes(tmp_path):
    pytest.importorskip("tensorrt_rtx")

    def build(model):
        save(model, tmp_path / "part.onnx")
        request = BuildRequest(
            backend="tensorrt-rtx", onnx=tmp_path / "part.onnx", engine=tmp_path / "engine"
        )
        compile_engine(request, [])
        return request.engine.stat().st_size

    return build


@BOTH
def test_weights_and_arithmetic_go_to_half_between_two_casts(precision):
    model = partition(DENSE, w=W)
    result = lowered(model, precision)
    assert [node.op_type for node in result.model.graph] == ["Cast", "MatMul", "Relu", "Cast"]
    assert [value.dtype for value in result.model.graph.initializers.values()] == [HALF[precision]]
    assert (result.kept, result.reduced) == ({}, {"dense", "relu"})
    assert result.runnable is (result.model if precision == "fp16" else model)


@BOTH
def test_the_engine_is_about_half_the_size(precision, engine_bytes):
    model = partition(DENSE.replace("64", "1024"), w=RNG.normal(size=(1024, 1024)).astype(np.float32))
    assert engine_bytes(lowered(model, precision, ()).model) <= 0.55 * engine_bytes(model)


@BOTH
def test_the_emulation_rounds_after_each_node_and_is_not_optimised_away(precision):
    model = partition(f"{X_TO_Y} {{ a = Mul(x, w)  b = Add(a, x)  y = Mul(b, a) }}", w=W[:2])

    def rounded(array):
        return array.astype(HALF[precision].numpy()).astype(np.float32)

    a = rounded(rounded(X) * rounded(W[:2]))
    found = Session(lowered(model, precision).emulated).run({"x": X})["y"]
    np.testing.assert_array_equal(found, rounded(rounded(a + rounded(X)) * a))


def test_the_emulation_shows_an_overflow_on_the_way():
    model = partition(f"{X_TO_Y} <float k = {{100}}> {{ a = Mul(x, k)  y = Div(a, k) }}")
    assert np.isinf(Session(lowered(model).emulated).run({"x": np.full_like(X, 1000)})["y"]).all()


LAYER_NORM = f"""{X_TO_Y} <float two = {{2}}, float epsilon = {{1e-5}}> {{
    [dense] h = MatMul(x, w)  [mean] m = ReduceMean<axes = [-1]>(h)  [centre] d = Sub(h, m)  [square] s = %s
    [variance] v = ReduceMean<axes = [-1]>(s)  [guard] g = Add(v, epsilon)  [root] r = Sqrt(g)
    [scale] n = Div(d, r)  [out] y = MatMul(n, w) }}"""


@pytest.mark.parametrize("square", ["Pow(d, two)", "Mul(d, d)"])
@pytest.mark.parametrize("cases", [[{"x": 300 * X}], [{"x": X}], []], ids=["seen", "seen_small", "unseen"])
def test_a_spelled_out_layer_norm_near_300_does_not_overflow(square, cases, engine_bytes):
    model = partition(LAYER_NORM % square, opset=13, w=W)
    result = lowered(model, cases=cases)
    assert result.kept.keys() - {"mean"} == {"square", "variance", "guard", "root"}
    feeds = {"x": 300 * X}
    assert error(Session(result.emulated).run(feeds), Session(model).run(feeds)) < 0.005
    assert engine_bytes(result.model)


RISKS = {
    "near_the_limit": (
        "<float k = {1e4}> { [n] a = Mul(x, k)  [m] b = Div(a, k)  y = Tanh(b) }",
        "nm",
        "reaches",
    ),
    "too_small": (
        "<float k = {1e-3}> { a = Mul(x, k)  [n] b = Mul(a, k)  [m] y = Div(b, k) }",
        "nm",
        "digits",
    ),
    "mean": (
        "<float k = {400}> { a = Add(x, k)  [n] b = ReduceMean(a)  y = Div(a, b) }",
        "n",
        "accumulates",
    ),
    "norm": ("<float k = {200}> { a = Mul(x, k)  [n] y = LpNormalization(a) }", "n", "accumulates"),
    "running_sum": ("<int64 k = {1}> { a = Relu(x)  [n] y = CumSum(a, k) }", "n", "drifts"),
}


@pytest.mark.parametrize("name", RISKS)
def test_what_is_at_risk_in_fp16_stays_in_fp32_with_its_reason(name):
    text, kept, reason = RISKS[name]
    result = lowered(partition(f"{X_TO_Y} {text}"))
    assert result.kept.keys() == set(kept)
    assert all(reason in given for given in result.kept.values())
    assert result.reduced


def test_without_samples_what_accumulates_stays_in_fp32_with_its_own_reason():
    text = (
        f"{X_TO_Y} <float k = {{1e9}}> {{ [large] a = Mul(x, k)  b = Tanh(a)  [n] y = LpNormalization(b) }}"
    )
    assert "accumulates" in lowered(partition(text), cases=()).kept["n"]


def test_bf16_has_the_range_that_fp16_lacks():
    assert lowered(partition(f"{X_TO_Y} {RISKS['near_the_limit'][0]}"), "bf16").kept == {}


@BOTH
def test_a_mask_that_no_case_used_is_still_safe(precision):
    text = """g (float[2,64] x, bool[2,64] mask) => (float[2,64] y)
        <float low = {-3.4028234e38}, float zero = {0}> {
        [dense] a = MatMul(x, w)  [pick] b = Where(mask, zero, low)  [add] c = Add(a, b)
        [softmax] d = Softmax(c)  [out] y = MatMul(d, w) }"""
    result = lowered(partition(text, w=W), precision, [{"x": X, "mask": np.ones(X.shape, bool)}])
    assert result.kept.keys() == {"pick", "add", "softmax"}
    assert np.isfinite(Session(result.emulated).run({"x": X, "mask": np.zeros(X.shape, bool)})["y"]).all()


@BOTH
def test_masked_attention_as_pytorch_exports_it_builds_with_its_products_in_half(precision, engine_bytes):
    text = """g (float[2,6,32,64] x, bool[2,1,32,32] mask) => (float[2,6,32,64] y)
        <float low = {-3.4028234e38}, float zero = {0}> {
        k = Transpose<perm = [0, 1, 3, 2]>(x)  [scores] a = MatMul(x, k)  b = Where(mask, zero, low)
        c = Add(a, b)  p = Softmax(c)  lost = IsNaN(p)  q = Where(lost, zero, p)  [mix] y = MatMul(q, x) }"""
    feeds = {
        "x": RNG.normal(size=(2, 6, 32, 64)).astype(np.float32),
        "mask": RNG.random((2, 1, 32, 32)) < 0.9,
    }
    result = lowered(partition(text), precision, [feeds | {"x": feeds["x"] / 4}])
    assert result.reduced >= {"scores", "mix"}
    assert engine_bytes(result.model)


def test_a_guard_against_division_by_zero_survives():
    text = f"""{X_TO_Y} <float tiny = {{1e-12}}> {{ [abs] a = Abs(x)  [floor] b = Max(a, tiny)
        [div] c = Div(x, b)
        [dense] y = MatMul(c, w) }}"""
    result = lowered(partition(text, w=W))
    assert result.kept.keys() == {"floor", "div"}
    assert not Session(result.emulated).run({"x": 0 * X})["y"].any()


@BOTH
@pytest.mark.parametrize("cases", [[{"x": np.ones(8, np.float32), "rate": np.float32([1])}], []])
def test_sizes_that_pass_through_floats_stay_exact(precision, cases):
    text = """g (float[n] x, float[1] rate) => (float[m] y, float[1] third)
        <float[1] k = {3}, int64[1] zero = {0}> {
        size = Shape(x)  real = Cast<to = 1>(size)  [scale] a = Mul(real, rate)  [floor] b = Floor(a)
        end = Cast<to = 7>(b)  [relu] c = Relu(x)  [slice] y = Slice(c, zero, end)
        [div] third = Div(real, k) }"""
    result = lowered(partition(text), precision, cases)
    assert (result.kept.keys(), result.reduced) == ({"scale", "floor", "div"}, {"relu", "slice"})
    found = Session(result.emulated).run({"x": np.ones(4097, np.float32), "rate": np.float32([1])})
    assert (found["y"].shape, found["third"]) == ((4097,), np.float32(4097) / 3)


def test_resize_runs_in_half_with_its_scales_in_fp32(engine_bytes):
    text = """g (float[1,1,2,64] x) => (float[1,1,4,128] y)
        <float[4] s = {1, 1, 2, 2}> { [n] y = Resize(x, "", s) }"""
    result = lowered(partition(text), cases=[{"x": X[None, None]}])
    assert result.reduced == {"n"}
    assert result.model.graph.initializers["s"].dtype == ir.DataType.FLOAT
    assert engine_bytes(result.model)


def test_values_that_are_only_moved_are_not_rounded():
    text = (
        "g (float[2,64] x) => (float[64,2] t, float[2,64] y) { [move] t = Transpose(x)  [relu] y = Relu(x) }"
    )
    result = lowered(partition(text))
    np.testing.assert_array_equal(Session(result.emulated).run({"x": X})["t"], X.T)
    assert (result.kept, result.reduced) == ({}, {"relu"})


def test_a_result_may_be_an_output_twice_feed_a_node_and_be_captured():
    text = """g (float[2,64] x, bool c) => (float[2,64] a, float[2,64] y, float[2,64] a, float[64,64] w) {
        [dense] a = MatMul(x, w)  [relu] b = Relu(a)
        [if] y = If(c) <then_branch = t () => (float[2,64] p) { p = MatMul(b, w) },
                        else_branch = e () => (float[2,64] q) { q = Neg(a) }> }"""
    result = lowered(partition(text, w=W), cases=[{"x": X, "c": np.array(flag)} for flag in (True, False)])
    assert result.kept == {"if": "Control flow stays in FP32."}


def test_control_flow_is_the_reason_also_where_its_result_is_large():
    text = """g (float[2,64] x, bool c) => (float[2,64] y) {
        [if] y = If(c) <then_branch = t () => (float[2,64] p) { p = Abs(x) },
                        else_branch = e () => (float[2,64] q) { q = Neg(x) }> }"""
    result = lowered(partition(text), cases=[{"x": X * 1e5, "c": np.array(True)}])
    assert result.kept == {"if": "Control flow stays in FP32."}


def chain_with_cancellation():
    """Adding 1000 and taking it away again loses all digits after the point, in three nodes of 43."""
    steps = [f"t{index + 1} = Neg(t{index})" for index in range(40)]
    steps[17] = "[up] u = Add(t17, k)  [abs] v = Abs(u)  [down] t18 = Sub(v, k)"
    text = f"{X_TO_Y} <float k = {{1000}}> {{ t0 = MatMul(x, w)  {' '.join(steps)}  y = Neg(t40) }}"
    return partition(text, w=W)


def test_a_missed_tolerance_raises_only_the_nodes_at_fault():
    result = lowered(chain_with_cancellation(), tolerance=0.005)
    assert result.kept.keys() == {"up", "abs", "down"}
    assert "tolerance" in result.kept["up"]


def test_a_miss_that_only_the_file_shows_is_searched_for_too():
    class WrongInHalf(Session):
        def __init__(self, model):
            super().__init__(model)
            self.bias = any(n.op_type == "MatMul" and n.inputs[1].dtype == HALF["fp16"] for n in model.graph)

        def run(self, feeds):
            return {name: value + self.bias for name, value in super().run(feeds).items()}

    model = partition(DENSE, w=W)
    expected = Session(model).run({"x": X})
    made, kept = lower(
        model, "fp16", sampled({"x": X}), lambda _, found: error(found, expected) / 0.05, WrongInHalf, {}
    )
    assert "dense" in kept
    assert made is None or "dense" not in made.nodes


def test_with_few_runs_more_is_raised_and_the_tolerance_still_holds():
    result = lowered(chain_with_cancellation(), tolerance=0.005, max_runs=2)
    assert result.kept.keys() > {"up", "abs", "down"}
    assert result.reduced


def test_when_error_builds_up_everywhere_the_weights_stay_in_half():
    steps = " ".join(f"t{index + 1} = Mul(t{index}, k)" for index in range(60))
    text = f"{X_TO_Y} <float k = {{1.0004}}> {{ t0 = Relu(x)  {steps}  [dense] y = MatMul(t60, w) }}"
    result = lowered(partition(text, w=W), tolerance=0.002)
    assert "dense" in result.reduced
    assert result.kept


def test_a_tolerance_that_half_cannot_meet_gives_back_the_partition():
    model = partition(DENSE, w=W)
    result = lowered(model, tolerance=1e-7)
    assert result.model is model
    assert result.kept.keys() == {"dense", "relu"}


def test_an_error_that_is_not_a_number_does_not_pass():
    model = partition(DENSE, w=W)
    assert lower(model, "fp16", sampled({"x": X}), lambda *_: math.nan, Session, {})[0] is None


def test_noise_that_fp32_has_too_is_not_held_against_half():
    assert lower(partition(DENSE, w=W), "fp16", sampled({"x": X}), lambda *_: 5.0, Session, {})[1] == {}


@BOTH
def test_a_partition_that_is_half_already_stays_as_it_is(precision):
    model = partition(
        f"{X_TO_Y} {{ h = Cast<to = 10>(x)  r = Relu(h)  f = Cast<to = 1>(r)  [n] y = Neg(f) }}"
    )
    result = lowered(model, precision)
    assert result.model is result.runnable is result.emulated is model
    assert "n" in result.kept


@pytest.mark.parametrize("opset", [7, 11, 18])
def test_bf16_moves_an_old_model_to_an_opset_that_has_it(opset, engine_bytes):
    text = """g (float[1,32,2,2] x) => (float[1,128,1,1] y) {
        [conv] a = Conv(x, w)  [softmax] b = Softmax<axis = 1>(a)  [pool] y = ReduceMax%s }"""
    reduce = "(b, axes)" if opset == 18 else "<axes = [2, 3]>(b)"
    model = partition(text % reduce, opset=opset, w=W.reshape(128, 32, 1, 1), axes=np.array([2, 3]))
    result = lowered(model, "bf16", [{"x": X.reshape(1, 32, 2, 2)}])
    assert (result.model.opset_imports[""], result.reduced) == (22, {"conv", "softmax", "pool"})
    assert engine_bytes(result.model)


def test_a_node_that_the_backend_lacks_in_half_is_found_by_repair(pipeline):
    text = f"{X_TO_Y} {{ [dense] a = MatMul(x, w)  [celu] b = Celu(a)  [relu] y = Relu(b) }}"
    result = pipeline(parse(text, opset=28, w=W), precision="fp16", samples=[{"x": X}], min_partition_size=1)
    (repair,) = result.report.repairs
    assert (repair.action, repair.nodes, result.report.fallbacks) == ("raise_precision", ("celu",), ())
    kept = [(each.node, each.reason) for each in result.report.precision.kept_fp32]
    assert kept == [("celu", "The backend does not build it in FP16.")]
    assert "Cast" in {node.op_type for node in onnx.load(result.output / repair.reproducer).graph.node}


def test_a_partition_without_floats_is_left_alone():
    model = partition("g (double[2] x) => (double[2] y) { y = Neg(x) }")
    assert lowered(model, cases=()).model is model
