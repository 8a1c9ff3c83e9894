import numpy as np
import pytest

from tests.backends.tensorrt.rewrites.trial import Trial

RANDOM = np.random.default_rng(0)
WEIGHTS = {"w": RANDOM.normal(size=(2, 2, 3)), "depthwise": RANDOM.normal(size=(2, 1, 3)), "b": np.ones(2)}
WEIGHTS = {name: array.astype(np.float32) for name, array in WEIGHTS.items()}


def trial(node, opset=18, inputs="float[N,2,L] x", outputs="float[N,2,M] y"):
    return Trial(f"g ({inputs}) => ({outputs}) {{ {node} }}", "failed", opset, WEIGHTS)


@pytest.mark.parametrize("opset", [7, 12, 22])
@pytest.mark.parametrize(
    "node",
    [
        "Conv(x, w)",
        "Conv<pads=[1,2], strides=[2], kernel_shape=[3]>(x, w, b)",
        "Conv<group=2, dilations=[2], pads=[2,2]>(x, depthwise, b)",
        'Conv<auto_pad="SAME_LOWER", strides=[2]>(x, w)',
        "ConvTranspose<pads=[1,0], strides=[3], output_padding=[1]>(x, w, b)",
        "MaxPool<kernel_shape=[3], pads=[1,0], strides=[2]>(x)",
        "AveragePool<kernel_shape=[3], pads=[1,1], count_include_pad=1>(x)",
        "LpPool<kernel_shape=[2], p=2>(x)",
    ],
)
def test_a_1d_layer_becomes_a_2d_one_with_the_same_results(node, opset):
    lifted = trial(f"y = {node}", opset)
    assert lifted.ops == ["Unsqueeze", node.replace("<", "(").split("(")[0], "Squeeze"]
    lifted.assert_same(lifted.inputs(L=9))
    lifted.assert_same(lifted.inputs(N=1, L=3))
    if opset == 22:
        lifted.assert_builds()


def test_a_transposed_convolution_keeps_its_output_shape():
    lifted = trial("y = ConvTranspose<strides=[2], output_shape=[10]>(x, w)", inputs="float[N,2,5] x")
    lifted.assert_same()


def test_weights_that_are_an_input_are_lifted_too():
    trial("y = Conv(x, v)", inputs="float[N,2,L] x, float[2,2,3] v").assert_same()


def test_a_2d_convolution_stays():
    assert not trial("y = Conv(x, v)", 18, "float[1,2,5,5] x, float[2,2,3,3] v", "float[1,2,3,3] y").rules


def test_a_pool_whose_indices_are_read_stays():
    assert not trial("y, i = MaxPool<kernel_shape=[2]>(x)", outputs="float[N,2,M] y, int64[N,2,M] i").rules
