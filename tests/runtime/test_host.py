import numpy as np
import onnx
import onnxruntime
import pytest

from seamline.runtime.host import CPU, HostSession
from seamline.runtime.saturation import cpu_saturates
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


def test_the_probe_tells_whether_this_cpu_saturates():
    text = "g (uint8[32,64] x) => (int32[32,32] y) { y = MatMulInteger(x, w) }"
    model = parse(text, w=np.full((64, 32), 127, np.int8)).SerializeToString()
    session = onnxruntime.InferenceSession(model, providers=[CPU])
    (sums,) = session.run(None, {"x": np.full((32, 64), 255, np.uint8)})
    assert cpu_saturates() == (sums[0, 0] != 64 * 255 * 127)
