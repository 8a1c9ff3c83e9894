"""Each misreading that `benchmarks/misreadings.py` found, through a job that never sees the telling input."""

import numpy as np
import onnx
import pytest

from benchmarks.misreadings_cases import finish, from_text
from benchmarks.misreadings_check import check, comparison, infer, reference
from benchmarks.misreadings_jobs import run_networks
from tests.pipeline.harness import noise, parse

SIGNS = np.float32([[[-3, 2, -1], [4, -5, 6]]])
CONSTANTS = """<float two = {2}, float five = {5}, float inf = {inf}, int64[2] pads = {-1, 2},
    float[4] half = {1, 1, 0.5, 0.5}, float[4] odd = {1, 1, 0.8, 1.25}, float[4] any = {1, 1, 1, 0.7071},
    int8 byte = {1}>"""


def case_of(inputs, node, opset, feeds):
    case = from_text(f"({inputs}) => (float[] y) {CONSTANTS} {{ y = {node} }}", opset)
    case.feeds |= feeds
    return finish(case)


def convert(pipeline, model, feeds, folder, **options):
    """The parser misreads the model, and the networks of the job's bundle compute it."""
    found = {key: value for step in check(model, feeds, None, folder) for key, value in step.items()}
    assert found["verdict"] in ("misread", "differs")
    result = pipeline(model, min_partition_size=1, targets=["sm89"], **options)
    assert result.report.verification.outcome == "passed"
    expected = infer(model, feeds)
    assert comparison(model)(run_networks(result.report, result.unpack(), feeds, ["y"]), expected)
    return result.report


@pytest.mark.parametrize(
    ("inputs", "node", "opset", "feeds"),
    [
        ("float[4,5] x", "Trilu(x)", 18, {}),
        ("float16[5] x, float16[5] z", "Mean(x, z, x)", 18, {}),
        ("float[2,4,3] x, float[4] s, float[4] b", "GroupNormalization<num_groups=1>(x, s, b)", 21, {}),
        ("float[1,2,4,6] x", 'SpaceToDepth<blocksize=2, mode="CRD">(x)', 28, {}),
        ("float[6] x", "Clip(x, five, two)", 18, {}),
        ("int8[3] x", "Clip(x, byte)", 19, {"x": np.int8([-3, 0, 2])}),
        ("float[1,2,3] x", "GlobalLpPool<p=3>(x)", 18, {"x": SIGNS}),
        ("float[1,2,3] x", "ReduceL1<noop_with_empty_axes=1>(x)", 18, {"x": SIGNS}),
        ("float[1,2,3] x", "LogSoftmax(x)", 18, {"x": SIGNS * 40}),
        ("float[1,2,3] x", "LogSoftmax(x)", 11, {"x": SIGNS * 40}),
        ("float16[1,2,3] x", "LogSoftmax<axis=1>(x)", 18, {"x": np.float16(SIGNS * 40)}),
        ("float[1,2,5,7] x", 'Resize<mode="linear">(x, , half)', 18, {}),
        ("float[1,2,4,6] x", 'Resize<mode="cubic">(x, , odd)', 13, {}),
        (
            "float[1,1,2,2] x, float[1,2,2,2] w, float[2] b",
            "ConvTranspose<strides=[3,3], output_padding=[0,2]>(x, w, b)",
            18,
            {},
        ),
    ],
)
def test_a_misread_node_is_rewritten_and_stays_in_the_engine(pipeline, inputs, node, opset, feeds, tmp_path):
    report = convert(pipeline, *case_of(inputs, node, opset, feeds), tmp_path)
    assert (report.summary.engines, report.fallbacks, report.verification.level) == (1, (), "network")


@pytest.mark.parametrize(
    ("inputs", "node", "feeds"),
    [
        ("float[2] x", "Mod<fmod=1>(x, five)", {"x": np.float32([1, -1.0000001e9])}),
        ("float[4] x", 'Pad<mode="wrap">(x, pads)', {}),
        ("float[1,1,2,9] x", 'Resize<mode="linear">(x, , any)', {}),
    ],
)
def test_a_misread_node_without_a_rewrite_falls_back(pipeline, inputs, node, feeds, tmp_path):
    report = convert(pipeline, *case_of(inputs, node, 19, feeds), tmp_path)
    assert [each.op_type for each in report.fallbacks] == [node.split("(")[0].split("<")[0]]
    assert "misread" not in [each.fault for each in report.repairs]


def test_a_log_softmax_that_another_rule_makes_is_rewritten_too(pipeline):
    model = parse("g(float[1,3] x, int64[1] label) => (float y) { y = SoftmaxCrossEntropyLoss(x, label) }")
    sample = {"x": noise(1, 3), "label": np.int64([0])}
    result = pipeline(model, samples=[sample], min_partition_size=1, targets=["sm89"])
    assert (result.report.summary.engines, result.report.fallbacks) == (1, ())
    feeds = sample | {"x": np.float32([[-100, 100, 0]])}
    assert run_networks(result.report, result.unpack(), feeds, ["y"]) == [200]


def test_a_clip_with_one_bound_keeps_negative_values_in_bfloat16(pipeline):
    text = "g(float[4,8] x) => (float[4,8] y) { a = MatMul(x, w) b = Clip(a, , most) y = MatMul(b, w) }"
    model = parse(text, w=np.eye(8, dtype=np.float32), most=np.float32(2))
    options = {"precision": "bf16", "min_partition_size": 1, "targets": ["sm89"]}
    result = pipeline(model, samples=[{"x": np.ones((4, 8), np.float32)}], **options)
    assert ([each.precision for each in result.report.partitions], result.report.repairs) == (["bf16"], ())
    (found,) = run_networks(result.report, result.unpack(), {"x": np.full((4, 8), -3, np.float32)}, ["y"])
    assert (found == -3).all()


@pytest.mark.parametrize("node", ["MeanVarianceNormalization<axes=[0], epsilon=1.0>(x)", "Mul(x, window)"])
def test_attributes_that_onnx_runtime_does_not_know_are_not_ignored(pipeline, node):
    text = f"""g(float[6] x) => (float[6] y) {{
        size = Size(x) window = HammingWindow<alpha=0.5, beta=0.5>(size) y = {node} }}"""
    model, x = parse(text, 29), noise(6)
    result = pipeline(model, min_partition_size=1, targets=["sm89"])
    for partition in (each for each in result.report.partitions if each.engine):
        assert not {"HammingWindow", "MeanVarianceNormalization"} & {
            each.op_type for each in onnx.load(result.unpack() / partition.onnx).graph.node
        }
    (found,) = reference(onnx.load(result.output / "partitioned.onnx"), {"x": x})
    np.testing.assert_allclose(found, reference(model, {"x": x})[0], atol=1e-5)


@pytest.mark.parametrize(
    ("attributes", "scales"),
    [
        ('mode="linear"', "half"),
        ('mode="linear", coordinate_transformation_mode="pytorch_half_pixel"', "half"),
        ('coordinate_transformation_mode="asymmetric", nearest_mode="floor"', "odd"),
    ],
)
def test_a_resize_is_right_at_the_sizes_between_those_verified(pipeline, attributes, scales):
    model, _ = case_of("float[1,2,4,4] x", f"Resize<{attributes}>(x, , {scales})", 18, {})
    for value, names in ((model.graph.input[0], "HW"), (model.graph.output[0], "hw")):
        for dim, name in zip(value.type.tensor_type.shape.dim[2:], names, strict=True):
            dim.dim_param = name
    result = pipeline(
        model, min_partition_size=1, targets=["sm89"], dims={"H": [2, 20, 40], "W": [2, 20, 40]}
    )
    assert (result.report.summary.engines, result.report.fallbacks) == (1, ())
    bundle, rng = result.unpack(), np.random.default_rng(0)
    for size in ((3, 7), (13, 2), (39, 21)):
        feeds = {"x": rng.normal(size=(1, 2, *size)).astype(np.float32)}
        (found,) = run_networks(result.report, bundle, feeds, ["y"])
        np.testing.assert_allclose(found, infer(model, feeds)[0], atol=1e-4, strict=True)


@pytest.mark.parametrize("scale", [1e-9, 1e-30, -0.3, np.nan])
def test_a_resize_by_a_scale_that_no_padding_suits_falls_back(pipeline, scale):
    text = 'm (float[1,2,L] x) => (float[1,2,M] y) { y = Resize<mode="linear">(x, "", scales) }'
    model = parse(text, scales=np.float32([1, 1, scale]))
    report = pipeline(model, kind="plan", min_partition_size=1, dims={"L": [10, 30, 100]}).report
    assert [each.op_type for each in report.fallbacks] == ["Resize"]


def test_a_signal_that_is_resized_to_a_300th_stays_in_its_engine(pipeline):
    text = 'm (float[1,2,L] x) => (float[1,2,M] y) { y = Resize<mode="linear">(x, "", scales) }'
    model = parse(text, scales=np.float32([1, 1, 1 / 300]))
    result = pipeline(model, min_partition_size=1, targets=["sm89"], dims={"L": [300, 3000, 30_000]})
    assert (result.report.summary.engines, result.report.fallbacks) == (1, ())
    for length in (599, 12_345):
        feeds = {"x": noise(1, 2, length)}
        (found,) = run_networks(result.report, result.unpack(), feeds, ["y"])
        np.testing.assert_allclose(found, infer(model, feeds)[0], atol=1e-4, strict=True)
