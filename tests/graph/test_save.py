from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from seamline.graph import save as saving
from seamline.graph.normalise import normalise
from seamline.graph.save import Scratch, save
from tests.graph import forms
from tests.graph.forms import PLAIN, W, X, assert_same, parse
from tests.graph.running import CONFIG, loaded, run


def weight_in_branch():
    text = """g (float[2,4] x) => (float[2,512] y) <float zero = {0}> {
        total = ReduceSum<keepdims = 0>(x)  c = Greater(total, zero)
        a = If(c) <then_branch = t () => (float[2,512] p) { p = MatMul(x, w) },
                   else_branch = e () => (float[2,512] q) { n = Neg(x)  q = MatMul(n, v) }>
        b = Sin(a)  y = Relu(b) }"""
    model = parse(text, v=W)
    model.graph.node[2].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(W, "w"))
    return model


MODELS = {
    "main": forms.plain(),
    "branch": weight_in_branch(),
    "function": forms.zipped(forms.weight_in_function("w.bin")),
}


@pytest.fixture(params=MODELS)
def model(request, tmp_path):
    return loaded(MODELS[request.param], tmp_path)


def assert_runs(path):
    assert_same(run(path, PLAIN.feeds), [PLAIN.outputs[0][1]])


def test_saving_is_deterministic_and_changes_nothing(model, tmp_path):
    before = ir.to_proto(model)
    assert save(model, tmp_path / "one.onnx") is None
    save(model, tmp_path / "two.onnx")
    assert (tmp_path / "one.onnx").read_bytes() == (tmp_path / "two.onnx").read_bytes()
    assert ir.to_proto(model) == before
    assert_runs((tmp_path / "one.onnx").read_bytes())


def test_above_the_limit_the_weights_go_beside_the_model(model, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "MAX_SELF_CONTAINED_BYTES", W.nbytes)
    assert save(model, tmp_path / "big.onnx") == tmp_path / "big.onnx.data"
    assert (tmp_path / "big.onnx").stat().st_size < 1024
    assert_runs(tmp_path / "big.onnx")


def test_both_runtimes_load_a_scratch_file(model, tmp_path):
    trt = pytest.importorskip("tensorrt_rtx")
    path = Scratch(tmp_path / "scratch").write(model, "part")
    assert path.stat().st_size < 1024
    assert_runs(path)
    logger = trt.Logger(trt.Logger.INTERNAL_ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(path))
    assert tuple(network.get_output(0).shape) == (2, 512)


def test_scratch_writes_each_tensor_once_from_any_thread(tmp_path):
    model = loaded(forms.plain(), tmp_path)
    scratch = Scratch(tmp_path / "scratch")
    copies = [normalise(model, CONFIG, fold=False) for _ in range(16)]
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(scratch.write, copies, map(str, range(16))))
    assert scratch.weights.stat().st_size == W.nbytes
    assert len({path.read_bytes() for path in paths}) == 1
    assert_runs(paths[-1])


def test_scratch_aligns_tensors_and_tells_a_new_one_from_a_freed_one(tmp_path):
    model = loaded(
        parse("g (float x) => (float[301] y) { y = Add(x, w) }", w=np.ones(301, np.float32)), tmp_path
    )
    scratch = Scratch(tmp_path / "scratch")
    for step in range(5):
        model.graph.initializers["w"].const_value = None
        model.graph.initializers["w"].const_value = ir.Tensor(np.full(301, step, np.float32))
        path = scratch.write(model, "part")
        assert run(path, {"x": np.zeros((), np.float32)})[0][0] == step
        where = onnx.load(path, load_external_data=False).graph.initializer[0].external_data
        assert int(where[1].value) % 64 == 0


def test_scratch_keeps_long_lists_of_integers_where_shape_inference_finds_them(tmp_path):
    outputs = ", ".join(f"p{index}" for index in range(600))
    text = f"g (float[600] x) => (float[1] p7) {{ {outputs} = Split(x, sizes) }}"
    path = Scratch(tmp_path / "scratch").write(
        loaded(parse(text, sizes=np.ones(600, np.int64)), tmp_path), "m"
    )
    assert run(path, {"x": np.arange(600, dtype=np.float32)})[0] == 7


def test_two_names_for_one_tensor_are_both_written(tmp_path):
    model = loaded(parse("g (float[2,4] x) => (float[4,512] y) { y = Add(v, w) }", v=W, w=W), tmp_path)
    model.graph.initializers["v"].const_value = model.graph.initializers["w"].const_value
    save(model, tmp_path / "out.onnx")
    assert_same(run(tmp_path / "out.onnx", {"x": X}), [2 * W])
    assert model.graph.initializers["w"].const_value.name == "w"


def test_a_failed_save_leaves_no_file(tmp_path):
    model = loaded(forms.plain(), tmp_path)
    (tmp_path / "blob").write_bytes(b"shortened")
    (tmp_path / "out").mkdir()
    with pytest.raises(OSError, match="became shorter"):
        save(model, tmp_path / "out/model.onnx")
    assert not list((tmp_path / "out").iterdir())
