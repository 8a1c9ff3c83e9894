import numpy as np
import onnx
import pytest

from seamline.backends.tensorrt.network import Network
from seamline.backends.tensorrt.readback import read_back
from seamline.backends.tensorrt.readback.layers import Layers
from tests.backends.tensorrt.readback.test_rules import parsed, run_network
from tests.pipeline.harness import noise, parse, run_onnx


def test_each_layer_without_a_rule_is_named_and_nothing_is_written(tmp_path):
    network = Network("tensorrt-rtx", ())
    trt, definition = network.library.trt, network.definition
    x, lengths = (
        definition.add_input("x", trt.float32, (1, 2, 3)),
        definition.add_input("n", trt.int32, (1, 2, 1)),
    )
    for name in ("first", "second"):
        layer = definition.add_ragged_softmax(x, lengths)
        layer.name, x = name, layer.get_output(0)
    definition.mark_output(x)
    unread = read_back(network, tmp_path / "network.onnx")
    assert unread == ("RAGGED_SOFTMAX first has no rule.", "RAGGED_SOFTMAX second has no rule.")
    assert not list(tmp_path.iterdir())


def test_the_layer_is_read_and_not_its_node(tmp_path):
    network = parsed(parse("g(float[2,3] x) => (float[2,3] y) { y = Add(x, x) }"), tmp_path)
    trt, layer = network.library.trt, network.definition.get_layer(0)
    layer.__class__ = trt.IElementWiseLayer
    layer.op = trt.ElementWiseOperation.PROD
    x = noise(2, 3)
    np.testing.assert_array_equal(run_network(network, {"x": x}, tmp_path)[0], x * x)


def test_attention_that_is_causal_from_the_lower_right(tmp_path):
    text = "g(float[1,2,Q,4] q, float[1,2,K,4] k) => (float[1,2,Q,4] y) { y = Attention(q, k, k%s) }"
    network = parsed(parse(text % "", 23), tmp_path)
    (layer,) = (each for each in Layers(network).all if each.kind == "ATTENTION_INPUT")
    layer.settings.attention.causal_kind = network.library.trt.CausalMaskKind.LOWER_RIGHT
    feeds = {"q": noise(1, 2, 3, 4), "k": noise(1, 2, 5, 4)}
    expected = run_onnx(parse(text % ", mask", 23, mask=np.tri(3, 5, 2, bool)), feeds)["y"]
    np.testing.assert_allclose(run_network(network, feeds, tmp_path)[0], expected, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_weight_with_several_readers_is_written_once(dtype, tmp_path):
    kind, weight = dtype.removesuffix("32"), noise(64, 64).astype(dtype)
    text = f"""g({kind}[2,3,64] x, int64[2] i) => ({kind}[2,3,64] y, {kind}[2,64] z) {{
        a = MatMul(x, w) y = MatMul(a, w) z = Gather(w, i) }}"""
    assert read_back(parsed(parse(text, w=weight), tmp_path), tmp_path / "network.onnx") == ()
    assert (tmp_path / "network.onnx.data").read_bytes() == weight.tobytes()
    assert (tmp_path / "network.onnx").stat().st_size < weight.nbytes / 2


@pytest.mark.parametrize("is_beside", [True, False])
def test_external_weights_are_copied_only_into_another_folder(is_beside, tmp_path):
    weights = {"w": noise(64, 64), "v": noise(64, 64, seed=1)}
    model = parse("g(float[2,64] x) => (float[2,64] y) { a = MatMul(x, w) y = MatMul(a, v) }", **weights)
    (source := tmp_path / "a b").mkdir()
    onnx.save(model, source / "model.onnx", save_as_external_data=True, location="weights.bin")
    network, folder, x = Network("tensorrt-rtx", ()), source if is_beside else tmp_path, noise(2, 64)
    assert network.read(source / "model.onnx") == ()
    (actual,) = run_network(network, {"x": x}, folder)
    np.testing.assert_allclose(actual, x @ weights["w"] @ weights["v"], rtol=1e-4, atol=1e-3)
    assert (folder / "network.onnx.data").stat().st_size == (0 if is_beside else 2 * 64 * 64 * 4)


def test_an_assertion_fails_the_run_as_it_would_the_engine(tmp_path):
    model = parse("g(float[N,3] x, float[M,3] z) => (float[N,3] y) { y = Add(x, z) }")
    network = parsed(model, tmp_path)
    trt, definition = network.library.trt, network.definition
    shapes = [definition.add_shape(each).get_output(0) for each in network.inputs]
    equal = definition.add_elementwise(*shapes, trt.ElementWiseOperation.EQUAL)
    definition.add_assertion(equal.get_output(0), "equal")
    assert run_network(network, {"x": noise(2, 3), "z": noise(2, 3)}, tmp_path)[0].shape == (2, 3)
    with pytest.raises(Exception, match="ASSERTION"):
        run_network(network, {"x": noise(2, 3), "z": noise(1, 3)}, tmp_path)


def test_a_network_keeps_the_names_of_its_border_and_dimensions(tmp_path):
    model = parse("g(float[batch,3] t0) => (float[batch,3] t1) { a = Relu(t0) t1 = Neg(a) }")
    assert read_back(parsed(model, tmp_path), tmp_path / "network.onnx") == ()
    onnx.checker.check_model(tmp_path / "network.onnx", full_check=True)
    graph = onnx.load(tmp_path / "network.onnx").graph
    assert (list(graph.input), graph.output[0].name) == (list(model.graph.input), "t1")
