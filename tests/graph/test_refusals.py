import gzip
import itertools
import pickle
import stat
import tarfile
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from seamline.errors import InvalidModelError, LimitError
from tests.graph.forms import move_out, parse, plain, tarred, weight_in_function, with_external_data, zipped
from tests.graph.running import loaded

MODEL = plain().SerializeToString()
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 90387606\n"


def tar_link(kind):
    info = tarfile.TarInfo("model.onnx.data")
    info.type, info.linkname = kind, "model.onnx"
    return tarred({"model.onnx": MODEL, info: b""})


def zip_link():
    info = zipfile.ZipInfo("model.onnx.data")
    info.external_attr = (stat.S_IFLNK | 0o777) << 16
    return zipped({"model.onnx": MODEL, info: b"model.onnx"})


def encrypted():
    data = bytearray(zipped({"model.onnx": MODEL}))
    data[data.rindex(b"PK\x01\x02") + 8] |= 1
    return bytes(data)


def two_missing_files():
    model = plain()
    model.graph.initializer.append(numpy_helper.from_array(np.zeros(4, np.float32), "v"))
    for tensor in model.graph.initializer:
        move_out(tensor, f"{tensor.name}.bin")
    return model


def edited(edit):
    model = plain()
    edit(model.graph)
    return model


def graph(nodes, header="(float[2] x) => (float[2] y)", **more):
    return parse(f"g {header} {{ {nodes} }}", **more)


def sparse(indices, dims):
    model = graph("y = Add(x, s)")
    values = numpy_helper.from_array(np.ones(1, np.float32), "s")
    model.graph.sparse_initializer.append(
        helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), dims)
    )
    return model


def calls(depth, width):
    text = "g (float x) => (float y) { y = f.F0(x) }"
    for level in range(depth):
        callee = f"f.F{level + 1}" if level + 1 < depth else "Neg"
        body = " ".join(f"t{index + 1} = {callee}(t{index})" for index in range(width))
        text += f'<domain: "f", opset_import: ["": 18, "f": 1]> F{level} (t0) => (t{width}) {{ {body} }}'
    return parse(text, domains=["f"])


def nested_ifs(depth):
    body = "y0 = Neg(x)"
    for level in range(depth):
        body = f"""y{level + 1} = If(c) <then_branch = t () => (float y{level}) {{ {body} }},
                                         else_branch = e () => (float z) {{ z = Neg(x) }}>"""
    return graph(body, f"(float x, bool c) => (float y{depth})")


RECURSIVE = """g (float x) => (float y) {
        y = f.F(x) } <domain: "f", opset_import: ["f": 1]> F (a) => (b) { b = f.F(a) }"""
CAPTURED_CYCLE = """[if] y = If(c) <then_branch = t () => (float p) { p = Neg(y) },
                                    else_branch = e () => (float p) { p = Neg(x) }>"""

REFUSALS = {
    "empty": (b"", "is empty"),
    "cut_off": (MODEL[:5000], "cut off"),
    "cut_off_before_the_opsets": (MODEL[:-6], "cut off"),
    "cut_off_zip": (zipped({"model.onnx": MODEL})[:-40], "cut off"),
    "cut_off_tar": (tarred({"model.onnx": MODEL})[:3000], "cut off"),
    "cut_off_gzip": (gzip.compress(MODEL)[:-20], "cut off"),
    "cut_off_weights": (zipped(with_external_data() | {"model.onnx.data": b"1234"}), "onnx.data' is cut off"),
    "lfs_pointer": (LFS, "git-lfs pointer.*git lfs pull"),
    "lfs_pointer_in_zip": (zipped({"model.onnx": LFS}), "git-lfs pointer"),
    "lfs_pointer_as_weights": (zipped(with_external_data() | {"model.onnx.data": LFS}), "data' is a git-lfs"),
    "html": (b"\n\n<!DOCTYPE html>\n<html><body>Sign in</body></html>", "HTML page"),
    "json": (b'{"error": "Repository not found"}', "JSON"),
    "text": (b"Entry not found", "plain text"),
    "pytorch_zip": (zipped({"archive/data.pkl": b"", "archive/data/0": b""}), "PyTorch checkpoint"),
    "pytorch_legacy": (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "PyTorch checkpoint"),
    "pickle": (pickle.dumps({"weights": [1]}), "pickle"),
    "safetensors": (b'\x10\0\0\0\0\0\0\0{"w": {"dtype"', "safetensors"),
    "noise": (np.random.default_rng(1).bytes(4096), "not an ONNX model"),
    "zeros_in_gzip": (gzip.compress(bytes(1 << 20)), "filled with zeros"),
    "a_tensor": (numpy_helper.from_array(np.ones((2, 2))).SerializeToString(), "not an ONNX model"),
    "no_model": (zipped({"README.md": b"Hello"}), r"no ONNX model.*'README\.md'"),
    "several_models": (tarred({"a.onnx": MODEL, "b/b.ONNX": MODEL}), r"several.*'a\.onnx', 'b/b\.ONNX'"),
    "missing_weights": (two_missing_files(), r"'w\.bin', 'v\.bin'"),
    "encrypted": (encrypted(), "encrypted"),
    "member_twice": (zipped({"m.onnx": MODEL, "./m.onnx": MODEL}), "twice"),
    "zip_symlink": (zip_link(), "is a link"),
    "tar_symlink": (tar_link(tarfile.SYMTYPE), "is a link"),
    "tar_hard_link": (tar_link(tarfile.LNKTYPE), "is a link"),
    "cycle": (
        graph("[p] a = Add(x, b) [q] b = Neg(a) [r] y = Neg(b)"),
        "cycle through the nodes 'q', 'p'\\.",
    ),
    "cycle_by_capture": (graph(CAPTURED_CYCLE, "(float x, bool c) => (float y)"), "cycle.*'if'"),
    "recursive_function": (parse(RECURSIVE, domains=["f"]), "'F' call themselves"),
    "undefined_tensor": (graph("[n] y = Add(x, ghost)"), "'n' reads the tensor 'ghost'"),
    "undefined_output": (graph("z = Neg(x)"), "output 'y'.*undefined"),
    "no_outputs": (graph("z = Neg(x)", "(float x) => ()"), "no outputs"),
    "produced_twice": (graph("y = Neg(x) y = Abs(x)"), "'y' is produced twice"),
    "input_overwritten": (graph("x = Neg(x) y = Abs(x)"), "'x' is produced twice"),
    "untyped_input": (edited(lambda g: g.input[0].ClearField("type")), "input 'x' has no type"),
    "long_mapped_weight": (edited(lambda g: g.initializer[0].dims.pop()), "'w' has 8,192 bytes.*for 16"),
    "weight_without_data": (edited(lambda g: g.initializer[0].ClearField("raw_data")), "'w' has 0 bytes"),
    "short_typed_weight": (graph("y = Add(x, w)", "(float x) => (float y) <float[3] w = {1}>"), "1 values"),
    "sparse_index_outside": (sparse([2], [2]), "'s' has indices"),
    "too_few_inputs": (graph("[n] y = Add(x)"), "'n' is not a valid Add.*1 inputs, and takes 2"),
    "omitted_input": (graph('y = Add(x, "")'), "input 'B' is left out"),
    "attribute_of_another_opset": (graph("y = ReduceSum<axes = [0]>(x)"), "opset 18: there is no attribute"),
    "missing_attribute": (graph("y = Concat(x, x)"), "lacks the attribute 'axis'"),
    "mistyped_attribute": (graph("y = Softmax<axis = 1.0>(x)"), "must be of type INT"),
    "mixed_types": (graph("[n] y = Add(x, k)", "(float x, int64 k) => (float y)"), "types do not fit.*Add"),
    "unsupported_type": (graph("y = Sin(k)", "(int64 k) => (int64 y)"), "types do not fit.*Sin"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_bad_file_is_refused_by_what_it_is(name, tmp_path):
    content, message = REFUSALS[name]
    with pytest.raises(InvalidModelError, match=message):
        loaded(content, tmp_path)


ESCAPES = ["{}/secret", "../secret", "a/../../secret", "..\\secret", "C:\\secret"]


@pytest.mark.parametrize(("name", "pack"), list(itertools.product(ESCAPES, [zipped, tarred])))
def test_a_member_that_leaves_the_archive_is_refused(name, pack, tmp_path):
    with pytest.raises(InvalidModelError, match="absolute or climbs out"):
        loaded(pack({"model.onnx": MODEL, name.format(tmp_path): b"x"}), tmp_path)
    assert not list(tmp_path.rglob("secret"))


def weight_in_branch(location):
    model = nested_ifs(1)
    tensor = model.graph.node[0].attribute[0].g.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT)
    tensor.raw_data = bytes(4)
    move_out(tensor, location)
    return {"model.onnx": model.SerializeToString()}


@pytest.mark.parametrize("location", ESCAPES)
@pytest.mark.parametrize(
    "place", [lambda at: with_external_data("", at, "w"), weight_in_function, weight_in_branch]
)
def test_external_data_outside_the_models_folder_is_refused(location, place, tmp_path):
    (tmp_path / "secret").write_bytes(bytes(10_000))
    with pytest.raises(InvalidModelError, match="absolute or outside"):
        loaded(zipped(place(location.format(tmp_path))), tmp_path)


LIMITS = {
    "upload": (MODEL, {"max_upload_bytes": 100}),
    "zip_size": (zipped({"model.onnx": MODEL}), {"max_unpacked_bytes": 8000}),
    "tar_size": (tarred({"model.onnx": MODEL}), {"max_unpacked_bytes": 8000}),
    "gzip_size": (gzip.compress(MODEL), {"max_unpacked_bytes": 8000}),
    "sparse_size": (sparse([0], [2**25, 2**25]), {"max_unpacked_bytes": 2**37}),
    "zip_members": (zipped(with_external_data()), {"max_archive_members": 1}),
    "tar_members": (tarred(with_external_data()), {"max_archive_members": 1}),
    "nodes": (MODEL, {"max_nodes": 2}),
    "nested_nodes": (nested_ifs(3), {"max_nodes": 6}),
    "nodes_once_inlined": (calls(20, 10), {"max_nodes": 1_000_000}),
    "nested_graphs": (nested_ifs(4), {"max_nesting": 3}),
    "nested_calls": (calls(2000, 1), {"max_nesting": 24}),
}


@pytest.mark.parametrize("name", LIMITS)
def test_each_limit_names_its_setting(name, tmp_path):
    content, limit = LIMITS[name]
    with pytest.raises(LimitError, match=f"SEAMLINE_{next(iter(limit)).upper()}"):
        loaded(content, tmp_path, **limit)


def test_a_model_at_the_limits_loads(tmp_path):
    assert len(list(loaded(nested_ifs(24), tmp_path, max_nodes=49).graph.all_nodes())) == 49
