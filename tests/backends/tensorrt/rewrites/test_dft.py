import pytest

from tests.backends.tensorrt.rewrites.trial import Trial


def trial(node, shape, opset=20):
    result = ",".join("ABCD"[: shape.count(",") + 1])
    text = f"""g (float[{shape}] x) => (float[{result}] y)
        <int64 one = {{1}}, int64 twelve = {{12}}> {{ y = {node} }}"""
    return Trial(text, "refused", opset)


@pytest.mark.parametrize(
    ("node", "shape", "opset"),
    [
        ("DFT<onesided=1>(x)", "N,16,1", 20),
        ("DFT<onesided=1>(x)", "N,T,7,1", 20),
        ("DFT(x)", "N,6,T,2", 17),
        ("DFT<inverse=1>(x, , one)", "N,8,T,2", 20),
        ("DFT<inverse=1>(x, twelve)", "N,10,2", 20),
    ],
)
def test_a_short_transform_is_a_matrix_product(node, shape, opset):
    product = trial(node, shape, opset)
    assert product.ops.count("MatMul") == 1
    product.assert_same(tolerance=1e-4)
    product.assert_repaired("DFT")


@pytest.mark.parametrize("shape", ["N,T,1", "N,4096,1"])
def test_a_transform_of_open_or_great_length_stays(shape):
    assert not trial("DFT(x)", shape).rules
