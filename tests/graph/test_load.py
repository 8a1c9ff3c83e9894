import gc
import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper

from seamline.errors import InvalidModelError
from seamline.graph.load import load, uploaded_versions
from seamline.graph.normalise import normalise
from seamline.graph.save import Scratch, save
from tests.graph import forms
from tests.graph.forms import FORMS, PLAIN, W, assert_same, parse
from tests.graph.running import CONFIG, loaded, run


def load_form(name, folder):
    example = FORMS[name](folder / "blob")
    return load(folder / "blob", folder / "workspace", CONFIG), example


@pytest.mark.parametrize("name", FORMS)
def test_each_form_keeps_its_interface_and_numbers_through_load_normalise_and_save(name, tmp_path):
    model, example = load_form(name, tmp_path)
    for stage in (model, normalise(model, CONFIG, fold=False), normalise(model, CONFIG, fold=True)):
        assert [value.name for value in stage.graph.inputs] == list(example.feeds)
        assert [value.name for value in stage.graph.outputs] == [name for name, _ in example.outputs]
        assert save(stage, tmp_path / "saved.onnx") is None
        for path in (tmp_path / "saved.onnx", Scratch(tmp_path / "scratch").write(stage, "model")):
            onnx.checker.check_model(path)
            assert_same(run(path, example.feeds), [value for _, value in example.outputs])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("unsorted", ["product", "sin", "relu"]),
        ("unnamed_nodes", ["MatMul_0", "Sin_1", "Relu_2"]),
        ("like_named_nodes", ["layer", "layer_2", "layer_3"]),
    ],
)
def test_nodes_are_sorted_and_named(name, expected, tmp_path):
    assert [node.name for node in load_form(name, tmp_path)[0].graph] == expected


def test_a_made_up_name_never_displaces_a_given_one(tmp_path):
    text = """g (float x) => (float y) {
        a = Neg(x) [n] b = Neg(a) [n] c = Neg(b) [n_2] d = Neg(c) [Neg_0] y = Neg(d) }"""
    assert [node.name for node in loaded(parse(text), tmp_path).graph] == [
        "Neg_0_2",
        "n",
        "n_3",
        "n_2",
        "Neg_0",
    ]


def test_nested_nodes_are_named_too(tmp_path):
    names = [node.name for node in load_form("nested_captures", tmp_path)[0].graph.all_nodes()]
    assert all(names)
    assert len(set(names)) == len(names) == 8


def test_a_node_is_sorted_after_what_its_body_captures(tmp_path):
    text = """g (float x, bool c) => (float y) {
        [if] y = If(c) <then_branch = t () => (float p) { p = Abs(q)  q = Neg(a) },
                        else_branch = e () => (float p) { p = Neg(x) }>
        [neg] a = Neg(x) }"""
    graph = loaded(parse(text), tmp_path).graph
    assert [node.name for node in graph] == ["neg", "if"]
    assert [node.op_type for node in graph[1].attributes["then_branch"].value] == ["Neg", "Abs"]


def test_value_info_is_kept_only_for_operators_without_a_schema(tmp_path):
    text = (
        "g (float[2] x) => (float[2] y) <float[9] a, float[2] b> { a = Neg(x) b = acme.Magic(a) y = Neg(b) }"
    )
    first, second, _ = loaded(parse(text, domains=["acme"]), tmp_path).graph
    assert first.outputs[0].type is None
    assert (second.outputs[0].dtype, second.outputs[0].shape) == (ir.DataType.FLOAT, [2])


def test_a_wrong_declared_output_shape_and_a_negative_dimension_pass(tmp_path):
    model = loaded(parse("g (float[-1,4] x) => (float[7] y) { y = Neg(x) }"), tmp_path)
    assert model.graph.inputs[0].shape.is_dynamic(0)


def test_a_domain_that_is_used_and_not_imported_is_imported(tmp_path):
    model = loaded(parse("g (float[2] x) => (float[2] y) { y = com.microsoft.Gelu(x) }"), tmp_path)
    assert model.opset_imports == {"": 18, "com.microsoft": 1}


def test_the_uploaded_versions_are_remembered(tmp_path):
    model, _ = load_form("ir3_weights_among_inputs", tmp_path)
    assert (model.ir_version, uploaded_versions(model).ir_version) == (4, 3)
    model, _ = load_form("newest_opset", tmp_path)
    assert uploaded_versions(model).opsets == {"": onnx.defs.onnx_opset_version()}


def test_an_operator_of_the_newest_opset_keeps_that_opset(tmp_path):
    model = loaded(parse("g (float[2] x) => (float[2] y) { y = Log1p(x) }", opset=29), tmp_path)
    assert model.opset_imports[""] == 29


@pytest.mark.parametrize("name", ["bare", "typed_weight_data", "zip", "tar"])
def test_large_weights_are_mapped_and_not_copied(name, tmp_path):
    tensor = load_form(name, tmp_path)[0].graph.initializers["w"].const_value
    assert np.shares_memory(tensor.numpy(), tensor.numpy())
    assert not tensor.numpy().flags.writeable
    assert_same(tensor.numpy(), W)


@pytest.mark.parametrize("dtype", ["INT4", "BFLOAT16", "FLOAT8E4M3FN", "BOOL", "COMPLEX64"])
def test_mapped_weights_of_unusual_types_read_back(dtype, tmp_path):
    array = (np.arange(9001) % 7).astype(ir.DataType[dtype].numpy())
    model = parse("g (float x) => (float y) { y = acme.Use(x, w) }", domains=["acme"], w=array)
    assert_same(loaded(model, tmp_path).graph.initializers["w"].const_value.numpy(), array)


def test_a_file_per_weight_uses_up_no_descriptors(tmp_path):
    model = parse("g (float x) => (float y) { y = Neg(x) }")
    members = {}
    for index in range(100):
        model.graph.initializer.append(numpy_helper.from_array(W, f"w{index}"))
        members[f"w{index}"] = forms.move_out(model.graph.initializer[-1], f"w{index}")
    graph = loaded(forms.zipped({"m.onnx": model.SerializeToString(), **members}), tmp_path).graph
    gc.collect()
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    assert all(value.const_value.numpy()[0, 0] == W[0, 0] for value in graph.initializers.values())
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "export/v1").mkdir(parents=True)
    for name, data in forms.with_external_data("export/v1/").items():
        (tmp_path / name).write_bytes(data)
    return tmp_path / "export"


@pytest.mark.parametrize("given", [".", "v1/model.onnx"])
def test_a_local_call_finds_the_weights_beside_the_model(given, folder, tmp_path):
    model = load(folder / given, tmp_path / "workspace", CONFIG, neighbours=True)
    assert_same(run(model, PLAIN.feeds)[0], PLAIN.outputs[0][1])


def test_an_upload_never_reads_its_neighbours(folder, tmp_path):
    with pytest.raises(InvalidModelError, match=r"did not come with it: 'model\.onnx\.data'"):
        load(folder / "v1/model.onnx", tmp_path / "workspace", CONFIG)
    with pytest.raises(InvalidModelError, match="not a readable file"):
        load(folder, tmp_path / "workspace", CONFIG)


def test_a_linked_weight_file_is_not_followed(folder, tmp_path):
    (folder / "v1/model.onnx.data").rename(tmp_path / "elsewhere")
    (folder / "v1/model.onnx.data").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InvalidModelError, match="through a link"):
        load(folder, tmp_path / "workspace", CONFIG, neighbours=True)
