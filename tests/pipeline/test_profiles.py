import numpy as np
import pytest

from seamline.errors import InvalidDatasetError, InvalidOptionsError, MissingRangeError
from tests.pipeline.harness import noise, parse

CUT = {"exclude_ops": ["Sin"], "min_partition_size": 1}
N = {"N": [1, 2, 8]}
RELU = "m (float[N,4] x) => (float[N,4] y) { y = Relu(x) }"
PREDICTS_A_LENGTH = parse(
    """m (float[N] x) => (float[M] y) {
        t = ReduceSum<keepdims=0>(x) length = Cast<to=7>(t) [range] r = Range(zero, length, one)
        f = Cast<to=1>(r) twice = Concat<axis=0>(f, f) y = Tanh(twice) }""",
    zero=0,
    one=1,
)


def ends(profile):
    return profile.min, profile.opt, profile.max, profile.source


def test_ranges_carry_through_to_a_boundary(pipeline):
    result = pipeline(
        "m (float[N,4] x) => (float[M,4] y) { c = Concat<axis=0>(x, x) s = Sin(c) y = Relu(s) }",
        dims=N,
        **CUT,
    )
    assert ends(result.profile("x")) == ((1, 4), (2, 4), (8, 4), "declared")
    assert ends(result.profile("s")) == ((2, 4), (4, 4), (16, 4), "derived")
    assert [case.shapes["x"] for case in result.report.verification.cases] == [(2, 4), (1, 4), (8, 4), (3, 4)]


def test_a_size_that_falls_as_its_input_grows_is_bounded_by_its_extremes(pipeline):
    model = parse(
        """m (float[N,4] x) => (float[M] y) {
            n = Shape<end=1>(x) r = Mod(n, five) k = Sub(five, r) t = ReduceSum<keepdims=0>(x)
            e = Expand(t, k)
            s = Sin(e) y = Relu(s) }""",
        five=[5],
    )
    assert ends(pipeline(model, dims=N, **CUT).profile("s")) == ((1,), (3,), (5,), "derived")


def test_non_zero_in_the_middle_gives_engines_on_both_sides(pipeline):
    model = parse(
        """m (float[N,16] x) => (float[K,16] y) {
            [a] a = MatMul(x, w) [r] r = Relu(a) [nz] i = NonZero(r)
            [t] t = Transpose(i) [c] c = Cast<to=1>(t)
            [b] y = MatMul(c, v) }""",
        w=noise(16, 16),
        v=noise(2, 16),
    )
    result = pipeline(model, dims=N)
    assert result.accelerated == [{"a", "r"}, {"t", "c", "b"}]
    assert (result.profile("i").min, result.profile("i").max) == ((2, 0), (2, 128))
    assert result.report.model.data_dependent_ops == ("NonZero",)
    assert "built but not executed" in result.report.verification.detail
    assert not result.report.verification.engines_executed
    result.check({"x": noise(5, 16)})


def test_what_non_max_suppression_leaves_is_bounded_by_its_own_limit(pipeline):
    model = parse(
        "m (float[1,N,4] b, float[1,2,N] s) => (int64[K,3] y) "
        "{ k = NonMaxSuppression(b, s, most) y = Add(k, k) }",
        most=[5],
    )
    result = pipeline(model, dims={"N": [1, 20, 50]}, min_partition_size=1)
    assert (result.profile("k").min, result.profile("k").max) == ((0, 3), (10, 3))


def test_a_predicted_length_is_asked_for_by_name(pipeline):
    with pytest.raises(MissingRangeError, match=r'\{"values": \{"length": '):
        pipeline(PREDICTS_A_LENGTH, dims=N, min_partition_size=1)
    plan = pipeline(PREDICTS_A_LENGTH, kind="plan", dims=N, min_partition_size=1)
    assert plan.profile("r") is None
    assert "'length'" in plan.report.notes[0]


@pytest.mark.parametrize(
    "bound",
    [
        {"values": {"length": {"min": 1, "opt": 5, "max": 50}}},
        {"shapes": {"r": {"min": [1], "opt": [5], "max": [50]}}},
        {"shapes": {"twice": {"min": [2], "opt": [10], "max": [100]}}},
    ],
)
def test_a_predicted_length_takes_the_users_bound_on_any_tensor_that_shows_it(pipeline, bound):
    result = pipeline(PREDICTS_A_LENGTH, dims=N, min_partition_size=1, **bound)
    assert ends(result.profile("r")) == ((1,), (5,), (50,), "declared")
    result.check({"x": np.float32([3, 4])})


def test_a_sample_that_outgrows_a_declared_inner_bound_is_noted(pipeline):
    bound = {"length": {"min": 1, "max": 5}}
    report = pipeline(
        PREDICTS_A_LENGTH, samples=[{"x": np.float32([4, 4])}], values=bound, min_partition_size=1
    ).report
    assert "'length' was 8, outside the declared 1..5" in report.notes[0]


def test_samples_bound_the_inputs_as_they_are_and_a_predicted_length_with_headroom(pipeline):
    samples = [{"x": np.full(size, 4, np.float32)} for size in (2, 3, 5)]
    result = pipeline(PREDICTS_A_LENGTH, samples=samples, min_partition_size=1, headroom=1.5)
    assert ends(result.profile("x")) == ((2,), (3,), (5,), "observed")
    assert ends(result.profile("r")) == ((5,), (12,), (30,), "observed")


def test_an_input_that_sets_a_shape_gets_a_range_of_values(pipeline):
    model = parse(
        """m (float[1,1,4,4] x, int64[2] size) => (float[1,1,H,W] y) {
            s = Concat<axis=0>(lead, size) y = Resize(x, "", "", s) }""",
        lead=[1, 1],
    )
    with pytest.raises(MissingRangeError, match=r'\{"values": \{"size": '):
        pipeline(model)
    result = pipeline(model, values={"size": {"min": [2, 2], "opt": [8, 8], "max": [32, 16]}})
    assert result.report.summary.engines == len(result.report.partitions) == 1
    assert result.profile("size").values.max == (32, 16)
    result.check({"x": noise(1, 1, 4, 4), "size": np.array([6, 5])})


def test_several_profiles_and_targets(pipeline):
    result = pipeline(RELU, dims=N, profiles=[{"dims": {"N": [16, 32, 64]}}], targets=["sm86", "8.9"])
    (x,) = result.report.partitions[0].inputs
    assert [profile.max for profile in x.profiles] == [(8, 4), (64, 4)]
    assert x.profile == x.profiles[0]
    assert len(result.report.verification.cases) == 8
    first, sm86, sm89 = ((result.output / f"bundle{end}.zip").read_bytes() for end in ("", "-sm86", "-sm89"))
    assert first == sm86 != sm89


def test_dimensions_with_odd_names_and_sums_of_others(pipeline):
    model = parse("m (float[A,B] x, float[C] z) => (float[A,B] y, float[C] w) { y = Relu(x) w = Relu(z) }")
    for value, names in zip(model.graph.input, (["batch size", "?"], ["batch size + 1"]), strict=True):
        for dim, name in zip(value.type.tensor_type.shape.dim, names, strict=True):
            dim.dim_param = name
    result = pipeline(model, dims={"batch size": [1, 2, 3], "x[1]": 5})
    assert ends(result.profile("z")) == ((2,), (3,), (4,), "derived")
    assert result.report.partitions[0].outputs[0].shape == ("batch size", "x[1]")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({}, MissingRangeError, r"'N' \(of x\).*\{\"dims\": \{\"N\": "),
        ({"dims": {"n": 1}}, InvalidOptionsError, "no input has a dimension 'n'.*Valid choices: N"),
        ({"shapes": {"input": [1, 4]}}, InvalidOptionsError, "no input or tensor 'input'.*Valid choices: x"),
        ({"shapes": {"x": [4]}}, InvalidOptionsError, "rank 1, but the input has rank 2"),
        ({"shapes": {"x": [1, 5]}}, InvalidOptionsError, "fixes at 4"),
        (
            {"shapes": {"x": {"min": [9, 4], "opt": [9, 4], "max": [2, 4]}}},
            InvalidOptionsError,
            "min 9 is above max 2",
        ),
        ({"shapes": {"x": [3, 4]}, "dims": N}, InvalidOptionsError, "'N' is 1..8"),
        ({"dims": N, "backend": "tensorrt-rxt"}, InvalidOptionsError, "Did you mean 'tensorrt-rtx'"),
        ({"dims": N, "backend": "op-list"}, InvalidOptionsError, "ops: Field required"),
        ({"dims": N, "presicion": "fp16"}, InvalidOptionsError, "Did you mean 'precision'"),
        ({"dims": N, "tolerances": {"z": {}}}, InvalidOptionsError, "no output 'z'"),
        (
            {"dims": N, "samples": [{"x": noise(9, 4)}]},
            InvalidDatasetError,
            "'x' has the shape .9, 4.*outside",
        ),
    ],
)
def test_bad_input_names_the_cause(pipeline, options, error, words):
    with pytest.raises(error, match=words):
        pipeline(RELU, **options)


def test_inputs_can_be_given_another_shape_and_type(pipeline):
    model = "m (int64[1,4] x) => (float[1,4] y) { [cast] f = Cast<to=1>(x) [relu] y = Relu(f) }"
    result = pipeline(model, override_inputs={"x": {"shape": ["N", 4], "dtype": "int32"}}, dims=N)
    assert result.groups == [("tensorrt-rtx", {"cast", "relu"})]
    assert result.report.partitions[0].inputs[0].dtype == "int32"
    result.check({"x": np.int32([[-1, 0, 1, 2]] * 3)}, {"y": np.float32([[0, 0, 1, 2]] * 3)})


@pytest.mark.parametrize("shape", [{"shape": ["N", 4]}, {"shape": [2, 4]}])
def test_an_override_that_a_reshape_defeats_names_it(pipeline, shape):
    model = parse("m (float[1,4] x) => (float[1,2,2] y) { [fold] y = Reshape(x, to) }", to=[1, 2, 2])
    with pytest.raises(InvalidOptionsError, match="Reshape node 'fold'"):
        pipeline(model, kind="plan", override_inputs={"x": shape}, dims=N if "N" in shape["shape"] else {})
