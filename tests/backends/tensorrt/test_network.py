import re

import numpy as np
import onnx
import pytest

from seamline.backends.tensorrt.network import parse
from seamline.errors import BackendUnavailableError
from seamline.isolation import Child
from tests.runtime.bundles import model, saved


def parsed(text, tmp_path):
    return parse("tensorrt-rtx", [saved(text, tmp_path / "m.onnx")], ())[0]


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        ("g(float[4, 4] x) => (float y) { y = Det(x) }", "neither a layer nor a plugin for Det"),
        ("g(float[4] x) => (float[4] y) { y = custom.Magic(x) }", "neither a layer nor a plugin for Magic"),
        ("g(uint8[4] x, int64[2] i) => (uint8[2] y) { y = Gather(x, i) }", "UINT8"),
        ("g(float[4] x, float[5] z) => (float[4] y) { y = Add(x, z) }", "must be conformable"),
    ],
)
def test_a_refusal_names_the_node_and_gives_the_reason_alone(tmp_path, graph, reason):
    (error,) = parsed(graph, tmp_path).errors
    assert error.node.startswith("/layer0/")
    assert reason in error.message
    assert not re.search(r"\.cpp|cudaError|Assertion|\n", error.message)


def test_the_network_shows_narrowing_and_which_inputs_set_shapes(tmp_path):
    result = parsed("g(double[n] x, int64[2] to) => (double[a, b] y) { y = Reshape(x, to) }", tmp_path)
    assert (result.errors, result.shape_inputs) == ((), ("to",))
    assert [(t.name, t.dtype, t.shape) for t in (*result.inputs, *result.outputs)] == [
        ("x", "float32", (None,)),
        ("to", "int64", (2,)),
        ("y", "float32", (None, None)),
    ]


def test_a_child_judges_each_file_on_its_own_and_finds_external_data(tmp_path):
    good = model("g(float[500] x) => (float[500] y) { y = Add(x, w) }")
    good.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(500, np.float32), "w"))
    onnx.save(good, tmp_path / "good.onnx", save_as_external_data=True, location="weights.bin")
    (tmp_path / "bad.onnx").write_bytes(b"not a model")
    with Child("The parser") as child:
        paths = [tmp_path / name for name in ("good.onnx", "bad.onnx", "good.onnx")]
        results = child.call(parse, "tensorrt-rtx", paths, (), seconds=120)
    assert [bool(result.errors) for result in results] == [False, True, False]


def test_a_missing_plugin_library_names_the_setting(tmp_path):
    path = saved("g(float[1] x) => (float[1] y) { y = Neg(x) }", tmp_path / "m.onnx")
    with pytest.raises(BackendUnavailableError, match=r"missing\.so.*SEAMLINE_TENSORRT_PLUGINS"):
        parse("tensorrt-rtx", [path], [tmp_path / "missing.so"])
