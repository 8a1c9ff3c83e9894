import numpy as np
import pytest

from tests.backends.tensorrt.rewrites.trial import Trial


def test_an_image_of_bytes_is_cast_before_it_is_rearranged():
    text = """g (uint8[N,H,3] x) => (float[N,3,H] y) <int64[3] swap = {2, 1, 0}> {
        rgb = Gather<axis=2>(x, swap) planes = Transpose<perm=[0,2,1]>(rgb) y = Cast<to=1>(planes) }"""
    hoisted = Trial(text, "always")
    assert hoisted.ops == ["Cast", "Gather", "Transpose"]
    hoisted.assert_same({"x": np.array([[[0, 127, 128], [200, 201, 255]]], np.uint8)})
    hoisted.assert_repaired("(?i)uint8")


@pytest.mark.parametrize(
    "body",
    ["t = Add(x, x)", "t = Gather(table, i)"],
    ids=["arithmetic that wraps around", "a quantised table"],
)
def test_other_work_on_bytes_stays(body):
    text = f"""g (uint8[N] x, int64[N] i) => (float[N] y)
        <uint8[2] table = {{1, 2}}> {{ {body} y = Cast<to=1>(t) }}"""
    assert not Trial(text, "always").rules


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin"])
def test_any_and_all_work_on_integers(op):
    widened = Trial(
        f"g (bool[N,T] x) => (bool[N,1] y) <int64[1] axes = {{1}}> {{ y = {op}(x, axes) }}", "refused", 20
    )
    widened.assert_same({"x": np.array([[0, 0], [0, 1], [1, 1]], bool)})
    widened.assert_repaired("BOOL")
