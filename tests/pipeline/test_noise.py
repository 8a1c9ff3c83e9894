import numpy as np
import onnx_ir as ir

from seamline.graph.save import Scratch
from seamline.pipeline.cpu.sessions import SHAPE_OF, CpuSessions
from seamline.schema.config import PipelineConfig

NESTED = """<ir_version: 10, opset_import: ["": 18, "local": 1]>
g (float[N] x, bool c) => (float[N] a, float[N] b) {
    inner = local.Noise(x)  a = Neg(inner)
    b = If(c) <then_branch = yes() => (float[N] r) { r = RandomUniformLike<low=2.0, high=3.0>(x) },
               else_branch = no() => (float[N] s) { s = Neg(x) }> }
<domain: "local", opset_import: ["": 18]> Noise (t) => (n) { n = RandomNormalLike(t) }"""


def test_noise_in_functions_and_branches_repeats_and_the_model_stays_as_it_was(tmp_path):
    model = ir.from_onnx_text(NESTED)
    before = ir.to_proto(model)
    session = CpuSessions(Scratch(tmp_path), PipelineConfig(), 18).open(
        model, also=["inner"], shapes_of=["a"]
    )
    first, second = (session.run({"x": np.zeros(500, np.float32), "c": np.array(True)}) for _ in range(2))
    np.testing.assert_equal(first, second)
    assert 0.8 < first["inner"].std() < 1.2
    assert 2 <= first["b"].min() < first["b"].max() <= 3
    assert first[f"{SHAPE_OF}a"].tolist() == [500]
    assert ir.to_proto(model) == before
