import pytest

from tests.backends.tensorrt.rewrites.trial import Trial

CONSTANTS = """<float[3] up = {1, 1, 3}, float[3] down = {1, 1, 0.4}, int64[3] sizes = {2, 2, 7},
    float[0] none = {}>"""


def trial(node, opset=18):
    return Trial(f"g (float[2,2,L] x) => (float[A,B,C] y) {CONSTANTS} {{ y = {node} }}", "failed", opset)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_resize_after_a_recurrent_layer_builds_once_lifted(mode):
    text = f"""g (float[L,1,1] x) => (float[1,1,M] y)
        <float[1,4,1] w = {{1, 2, 3, 4}}, int64[1] one = {{1}}, float[3] scales = {{1, 1, 2}}> {{
        states = LSTM<hidden_size=1>(x, w, w)
        flat = Squeeze(states, one)
        signal = Transpose<perm=[1,2,0]>(flat)
        y = Resize<mode="{mode}">(signal, , scales)
    }}"""
    lifted = Trial(text, "failed")
    assert lifted.rules == ["lift_resize"]
    lifted.assert_repaired("resize_lowering")


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ('Resize<mode="linear">(x, , up)', 18),
        ('Resize<mode="linear">(x, , down)', 13),
        ('Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, , , sizes)', 18),
        (
            'Resize<mode="linear",coordinate_transformation_mode="pytorch_half_pixel">(x, none, none, sizes)',
            11,
        ),
        ('Resize<nearest_mode="ceil", coordinate_transformation_mode="asymmetric">(x, none, down)', 11),
        ("Resize(x, up)", 10),
        ("Upsample(x, up)", 9),
        ("Upsample<scales=[1.0, 1.0, 2.0]>(x)", 7),
    ],
)
def test_a_lifted_resize_gives_the_same_bits(node, opset):
    lifted = trial(node, opset=opset)
    for length in (3, 10):
        lifted.assert_same(lifted.inputs(L=length), tolerance=0)


@pytest.mark.parametrize(
    "node",
    [
        'Resize<mode="linear", antialias=1>(x, , down)',
        'Resize<keep_aspect_ratio_policy="not_larger">(x, , , sizes)',
    ],
)
def test_a_resize_that_more_axes_could_change_stays(node):
    assert not trial(node).rules
