"""Sizes that look constant on a few runs, and are not."""

import random
import re
import warnings

import numpy as np
import onnx
import pytest

from seamline.runtime import load
from tests.pipeline.harness import assert_close, noise, parse, run_onnx

CUT = {"exclude_ops": ["Sin"], "min_partition_size": 1}
LENGTHS = {"S": [16, 64, 512]}
WEIGHTS = {"w": noise(8, 8) / 3, "zero": 0, "one": 1, "yes": True, "at0": [0], "at1": [1], "at2": [2]}


def model(body, outputs="float[?,8] y", inputs="float[S,8] x", **constants):
    return parse(f"m ({inputs}) => ({outputs}) {{ {body} }}", **WEIGHTS, **constants)


def check(result, sizes, *, strict=True):
    """In the runtime, and in stock ONNX Runtime. `strict` also holds each call to the engines' profiles."""
    with (
        load(result.output / "bundle.zip", device="cpu", strict=strict) as session,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        for size in sizes:
            feeds = {"x": noise(size, 8)}
            assert_close(session.run(feeds), run_onnx(result.model, feeds), 1e-4)
    result.check(feeds, tolerance=1e-4)


def lengths(result):
    return {case.shapes["x"][0] for case in result.report.verification.cases if not case.skipped}


def test_the_last_chunk_is_not_taken_for_a_whole_one(pipeline):
    body = """h = MatMul(x, w) chunks = SplitToSequence(h, size) n = SequenceLength(chunks) i = Sub(n, one)
        last = SequenceAt(chunks, i) rows = Shape<end=1>(last) f = Cast<to=1>(rows) z = Div(last, f)
        y = MatMul(z, w)"""
    result = pipeline(model(body, size=16), dims=LENGTHS, **CUT)
    assert result.report.verification.outcome == "passed"
    assert (result.profile("last").max, result.profile("last").source) == ((16, 8), "derived")
    check(result, [17, 511, 40])


BUCKET = "n = Shape<end=1>(x) a = Greater(n, low) b = LessOrEqual(n, high) inside = And(a, b)"


def test_a_size_that_changes_inside_the_range_stays_symbolic(pipeline):
    body = f"""{BUCKET} k = Where(inside, at2, at1) h = Slice(x, at0, k) s = Sin(h) y = MatMul(s, w)
        rows = Shape<end=1>(y) count = Cast<to=1>(rows)"""
    result = pipeline(model(body, "float[?,8] y, float[1] count", low=[128], high=[256]), dims=LENGTHS, **CUT)
    assert (result.profile("s").min, result.profile("s").max) == ((1, 8), (2, 8))
    check(result, [100, 300, 200])


def test_both_sides_of_each_comparison_are_verified_though_it_sets_no_shape(pipeline):
    body = f"{BUCKET} h = MatMul(x, w) y = Where(inside, h, x)"
    result = pipeline(model(body, low=[128], high=[400]), dims=LENGTHS)
    assert lengths(result) >= {16, 64, 128, 129, 400, 401, 512}


def test_an_odd_size_inside_the_range_is_verified_and_follows_the_seed(pipeline):
    plain = model("y = MatMul(x, w)")
    found = [lengths(pipeline(plain, dims=LENGTHS, seed=seed)) - {16, 64, 512} for seed in (0, 0, 1)]
    assert found[0] == found[1] != found[2]
    assert all(size % 2 and 16 < size < 512 for (size,) in found)


def test_a_model_that_takes_only_multiples_is_verified_at_one(pipeline):
    result = pipeline(
        model("r = Reshape(x, blocks) y = MatMul(r, w)", "float[?,16,8] y", blocks=[-1, 16, 8]), dims=LENGTHS
    )
    (inside,) = lengths(result) - {16, 64, 512}
    assert inside % 16 == 0
    assert result.report.verification.outcome == "passed"
    assert "The Reshape node" in result.report.verification.limitations[0]


def test_a_profile_holds_a_peak_that_lies_far_from_both_ends(pipeline):
    body = "n = Shape<end=1>(x) k = Mod(n, m) h = Slice(x, at0, k) s = Sin(h) y = MatMul(s, w)"
    result = pipeline(model(body, m=[700]), dims={"S": [1, 2, 1000]}, **CUT)
    assert (result.profile("s").max, result.profile("s").source) == ((699, 8), "derived")


@pytest.mark.parametrize(
    "ranked",
    [
        "q = Squeeze(last)",
        """c = Equal(rows, at1) q = If(c) <then_branch = a () => (float[] u) { u = Squeeze(last, at0) },
            else_branch = b () => (float[] v) { v = Identity(last) }>""",
        "k = Min(rows, at2) f = Neg(k) t = Slice(wide, f, at2) q = Reshape(last, t)",
    ],
)
def test_a_rank_that_all_runs_agree_on_is_not_written_into_a_part(pipeline, ranked):
    body = f"""chunks = SplitToSequence(x, size) n = SequenceLength(chunks) i = Sub(n, one)
        last = SequenceAt(chunks, i) rows = Shape<end=1>(last) {ranked} s = Sin(q) y = MatMul(s, w)"""
    check(pipeline(model(body, "float[] y", size=37, wide=[-1, 8]), dims=LENGTHS, **CUT), [40, 75])


def test_a_squeeze_of_an_axis_that_is_1_in_the_whole_range_keeps_its_readers_in_an_engine(pipeline):
    result = pipeline(model("q = Squeeze(x) y = MatMul(q, w)", "float[8] y"), dims={"S": 1}, **CUT)
    assert result.profile("q").max == (8,)


def test_a_size_that_only_runs_show_still_gets_an_engine(pipeline):
    body = """list = SequenceConstruct(x)
        mapped = SequenceMap<body = b (float[] p) => (float[] q) { q = Sin(p) }>(list)
        t = SequenceAt(mapped, zero) c = Transpose(t) u = Unsqueeze(c, at0) y = Conv(u, k)"""
    result = pipeline(model(body, "float[1,4,?] y", k=noise(4, 8, 3)), dims=LENGTHS, **CUT)
    assert "Conv" not in {fallback.op_type for fallback in result.report.fallbacks}
    check(result, [33])


def test_a_computed_0_in_a_reshape_copies_the_size(pipeline):
    body = """n = Shape<end=1>(x) k = Mod(n, m) z = Min(k, at1) t = Concat<axis=0>(z, rest) r = Reshape(x, t)
        s = Sin(r) y = Relu(s)"""
    check(
        pipeline(model(body, "float[?,?] y", m=[37], rest=[-1]), dims=LENGTHS, **CUT), [38, 74], strict=False
    )


@pytest.mark.parametrize(
    "resize",
    [
        'v = Concat<axis=0>(scale, same) r = Resize(x, "", v)',
        "m = Mul(f, scale) k = Cast<to=7>(m) t = Tile(x, many) r = Slice(t, at0, k)",
    ],
)
def test_float_arithmetic_on_a_size_rounds_as_it_does_in_the_model(pipeline, resize):
    body = f"""n = Shape<end=1>(x) f = Cast<to=1>(n) scale = Div(target, f) {resize} s = Sin(r)
        h = MatMul(s, w) rows = Shape<end=1>(h) count = Cast<to=1>(rows) y = Add(h, count)"""
    constants = {"target": np.float32([224]), "same": np.float32([1]), "many": [16, 1]}
    result = pipeline(model(body, **constants), dims={"S": [16, 64, 300]}, **CUT)
    assert (result.profile("s").min, result.profile("s").max) == ((223, 8), (224, 8))
    check(result, [24, 23, 97])


def test_int32_arithmetic_on_a_size_may_wrap(pipeline):
    body = """n = Shape<end=1>(x) i = Cast<to=6>(n) m = Mul(i, large) c = Cast<to=7>(m) p = Greater(c, at0)
        k = Where(p, at2, at1) r = Slice(x, at0, k) s = Sin(r) y = MatMul(s, w)"""
    result = pipeline(model(body, large=np.int32([2**24])), dims={"S": [16, 64, 300]}, **CUT)
    check(result, [100, 200], strict=False)


def test_the_shape_that_an_unknown_operator_was_traced_with_is_not_taken_as_fixed(pipeline):
    traced = model(
        """n = Shape<end=1>(x) m = Mod(n, period) e = Equal(m, at0) k = Where(e, at2, at1)
        r = Slice(x, at0, k) t = com.microsoft.Trilu(r) s = Sin(t) y = MatMul(s, w)""",
        period=[37],
    )
    traced.graph.value_info.append(onnx.helper.make_tensor_value_info("t", 1, [1, 8]))
    check(pipeline(traced, dims=LENGTHS, **CUT), [36, 370], strict=False)


def test_a_sequence_of_mixed_ranks_gives_no_rank_though_inference_loses_its_elements(pipeline):
    body = """u = Unsqueeze(x, at0) both = SequenceConstruct(x, u)
        mapped = SequenceMap<body = b (float[] p) => (float[] q) { q = Neg(p) }>(both)
        n = Shape<end=1>(x) m = Mod(n, period) e = Equal(m, at0) c = Cast<to=7>(e) i = Squeeze(c)
        t = SequenceAt(mapped, i) s = Sin(t) y = MatMul(s, w)"""
    check(pipeline(model(body, "float[] y", period=[37]), dims=LENGTHS, **CUT), [36, 370])


def random_step(draw, n):
    """Nodes from t{n} to t{n+1}, whose rows follow from those of t{n}, and never run out."""
    a, b = sorted(draw.sample(range(3, 300), 2))
    m = draw.choice([4, 16, 32, 48])
    constants = {f"a{n}": [a], f"b{n}": [b], f"m{n}": [m], f"size{n}": m}
    repeat = "v = Concat<axis=0>(k, at1) after = Tile(before, v)"
    text = draw.choice(
        [
            "r = Mod(rows, m) k = Add(r, at1) after = Slice(before, at0, k)",
            "r = Mod(rows, m) f = Sub(m, r) p = Concat<axis=0>(at0, at0, f, at0) after = Pad(before, p)",
            f"g = Greater(rows, a) l = Less(rows, b) c = And(g, l) k = Where(c, at2, at1) {repeat}",
            f"r = Mod(rows, m) c = Equal(r, at2) k = Where(c, at2, at1) {repeat}",
            """c = Equal(rows, a) after = If(c) <
                then_branch = p () => (float[] u) { u = Concat<axis=0>(before, before) },
                else_branch = q () => (float[] v) { v = Neg(before) }>""",
            "c = SplitToSequence(before, size) l = SequenceLength(c) i = Sub(l, one) "
            "after = SequenceAt(c, i)",
            """c = SplitToSequence(before, size) f = SequenceAt(c, zero) l = SequenceInsert(c, f)
                after = ConcatFromSequence<axis=0>(l)""",
            """r = Mod(rows, m) k = Squeeze(r) f = Slice(before, at0, at1) after = Loop(k, yes, f) <
                body = p (int64 i, bool c, float[] u) => (bool g, float[] v) {
                    g = Identity(c) v = Concat<axis=0>(u, f) }>""",
            """r = Mod(rows, m) k = Squeeze(r) l = Loop(k, yes, at1) <
                body = p (int64 i, bool c, int64[1] u) => (bool g, int64[1] v) {
                    g = Identity(c) v = Add(u, at1) }>
                after = Slice(before, at0, l)""",
        ]
    )
    text = f"""rows = Shape<end=1>(t) before = MatMul(t, w) {text}
        left = Shape<end=1>(after) count = Cast<to=1>(left) mean = Div(after, count) out = Sin(mean)"""
    own = r"\b([abcfgiklmpqrtuv]|rows|size|before|after|left|count|mean)\b"
    return re.sub(own, rf"\g<1>{n}", text).replace("out =", f"t{n + 1} ="), constants


@pytest.mark.parametrize("seed", range(24))
def test_a_bundle_matches_onnx_runtime_at_sizes_that_its_job_never_saw(pipeline, seed):
    draw = random.Random(seed)
    texts, constants = zip(*(random_step(draw, n) for n in range(3)), strict=True)
    constants = {name: value for each in constants for name, value in each.items()}
    graph = model(f"t0 = Relu(x) {' '.join(texts)} y = MatMul(t3, w)", **constants)
    result = pipeline(graph, dims={"S": [16, 64, 320]}, **(CUT if seed % 3 else {"min_partition_size": 1}))
    assert result.report.verification.outcome == "passed"
    assert result.accelerated
    unseen = draw.sample(sorted(set(range(16, 321)) - lengths(result)), 60)
    inputs = [each for partition in result.report.partitions for each in partition.inputs]
    proven = all(each.profile is None or each.profile.source != "observed" for each in inputs)
    check(result, unseen, strict=proven)
    check(result, [1, 700], strict=False)
