import numpy as np
import onnx
import pytest

from seamline.runtime.host import HostSession
from tests.pipeline.harness import noise, parse


@pytest.mark.parametrize(
    ("given", "computed", "product"),
    [
        ("float16", "float16", "y = MatMul(t, w)"),
        ("float16", "float32", "c = Cast<to=1>(t) y = MatMul(c, w)"),
        ("int32", "float32", "c = Cast<to=1>(t) y = MatMul(c, w)"),
    ],
)
def test_a_transposed_product_loads_where_the_default_optimiser_crashes(tmp_path, given, computed, product):
    x, weight = (noise(3, 1, 2) * 2).astype(given), noise(2, 2).astype(computed)
    body = f"t = Transpose<perm=[1,0,2]>(x) {product}"
    text = f"g ({given}[S,1,2] x) => ({computed.removesuffix('32')}[1,S,2] y) {{ {body} }}"
    onnx.save(parse(text, w=weight), tmp_path / "model.onnx")
    actual = HostSession(tmp_path / "model.onnx").run({"x": x})["y"]
    np.testing.assert_allclose(actual, x.transpose(1, 0, 2) @ weight, atol=1e-2)
