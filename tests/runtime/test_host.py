import numpy as np
import onnx

from seamline.runtime.host import HostSession
from tests.pipeline.harness import noise, parse


def test_a_transposed_fp16_product_loads_where_the_default_optimiser_crashes(tmp_path):
    x, weight = noise(3, 1, 2).astype(np.float16), noise(2, 2).astype(np.float16)
    text = "g (float16[S,1,2] x) => (float16[1,S,2] y) { t = Transpose<perm=[1,0,2]>(x) y = MatMul(t, w) }"
    onnx.save(parse(text, w=weight), tmp_path / "model.onnx")
    actual = HostSession(tmp_path / "model.onnx").run({"x": x})["y"]
    np.testing.assert_allclose(actual, x.transpose(1, 0, 2) @ weight, atol=1e-2)
