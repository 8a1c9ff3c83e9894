import pytest

from tests.backends.tensorrt.rewrites.trial import Trial

X = "float[N,3,4] x"
IMAGE = "float[N,2,5,5] x, float[2,2,3,3] w, float[2] b"
PRODUCTS = [
    ("BiasGelu(x, b)", f"{X}, float[4] b", 3),
    ("FastGelu(x, b)", f"{X}, float[4] b", 3),
    ("FastGelu(x)", X, 3),
    ("Gelu(x)", X, 3),
    ("QuickGelu(x)", X, 3),
    ("QuickGelu<alpha=1.0>(x)", X, 3),
    ("FusedMatMul<alpha=0.5, transB=1>(x, x)", X, 3),
    ("FusedMatMul<transA=1>(x, x)", X, 3),
    ("FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, x)", "float[2,3,4,5] x", 4),
    (
        'FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(x, x, b)',
        "float[3,4] x, float[3] b",
        2,
    ),
    ('FusedConv<activation="Relu", pads=[1,1,1,1]>(x, w, b, x)', IMAGE, 4),
    ('FusedConv<activation="Clip", activation_params=[0.0, 1.5]>(x, w, b)', IMAGE, 4),
    ('FusedConv<activation="HardSigmoid", activation_params=[0.1, 0.4]>(x, w)', IMAGE, 4),
]


def trial(node, inputs, rank, opset=18):
    text = f"g ({inputs}) => (float[{','.join('ABCD'[:rank])}] y) {{ y = com.microsoft.{node} }}"
    return Trial(text, "refused", opset)


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize(("node", "inputs", "rank"), PRODUCTS)
def test_a_fused_operator_becomes_standard_ones(node, inputs, rank, opset):
    unfused = trial(node, inputs, rank, opset)
    assert unfused.rules == ["unfuse"]
    assert {each.domain for each in unfused.after.graph.node} == {""}
    unfused.assert_same()
    unfused.assert_builds()


def test_an_unknown_activation_stays():
    assert not trial('FusedGemm<activation="ScaledTanh">(x, x)', "float[3,3] x", 2).rules


def test_a_rewrite_that_needs_a_newer_opset_is_not_made():
    assert not trial("BiasGelu(x, b)", f"{X}, float[4] b", 3, opset=8).rules
