"""ONNX files as people have them. Each form writes a file, and says what the model must compute.

Each model has a Sin, at which a test can cut it.
"""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

X = np.array([[0.5, -1.0, 2.0, 0.25], [1.5, 0.75, -0.5, -2.0]], np.float32)
# Large enough to stay in the file when the model is loaded.
W = np.random.default_rng(0).normal(size=(4, 512)).astype(np.float32)
FORMS = {}


@dataclass(frozen=True)
class Example:
    feeds: dict
    outputs: list
    """Pairs of a name and a value, in the model's order."""


def form(write):
    FORMS[write.__name__] = write
    return write


def parse(text, opset=18, ir_version=9, domains=(), **weights):
    imports = "".join(f', "{domain}": {3 if domain == "ai.onnx.ml" else 1}' for domain in domains)
    model = onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": {opset}{imports}]> {text}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def zipped(members, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name) if isinstance(name, str) else name, data, compression)
    return buffer.getvalue()


def tarred(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name) if isinstance(name, str) else name
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def move_out(tensor, location, offset=0):
    """Make the tensor external, and return the contents of its file."""
    data = tensor.raw_data
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": len(data)}.items():
        tensor.external_data.add(key=key, value=str(value))
    return bytes(offset) + data


def plain(**header):
    text = """g (float[2,4] x) => (float[2,512] y) {
        [product] a = MatMul(x, w)  [sin] b = Sin(a)  [relu] y = Relu(b) }"""
    return parse(text, **header, w=W)


PLAIN = Example({"x": X}, [("y", np.maximum(np.sin(X @ W), 0))])


def with_external_data(folder="", location="model.onnx.data", member=None):
    model = plain()
    data = move_out(model.graph.initializer[0], location, offset=12)
    return {f"{folder}model.onnx": model.SerializeToString(), folder + (member or location): data}


def packed(name, pack):
    def write(path):
        path.write_bytes(pack())
        return PLAIN

    FORMS[name] = write


SYSTEM_FILES = {
    "__MACOSX/out/._model.onnx": b"\0\5\x16\7",
    "out/._model.onnx": b"\0\5\x16\7",
    "out/.DS_Store": b"",
}

packed("bare", lambda: plain().SerializeToString())
packed("gzip", lambda: gzip.compress(plain().SerializeToString(), mtime=0))
packed("zip", lambda: zipped(with_external_data()))
packed("zip_stored", lambda: zipped(with_external_data(), zipfile.ZIP_STORED))
packed("zip_subfolder", lambda: zipped(with_external_data("export/v1/", "weights/w.bin")))
packed("zip_macos_system_files", lambda: zipped(with_external_data("out/") | SYSTEM_FILES))
packed("zip_backslashes", lambda: zipped(with_external_data("out\\", "weights\\w.bin")))
packed("zip_other_case", lambda: zipped(with_external_data("", "Weights.bin", "weights.BIN")))
packed("zip_decomposed_name", lambda: zipped(with_external_data("", "\u00e9.bin", "e\u0301.bin")))
packed("zip_no_suffix", lambda: zipped({"model.pb": plain().SerializeToString(), "README": b"Hello"}))
packed("tar", lambda: tarred(with_external_data("./")))
packed("tar_gz", lambda: gzip.compress(tarred(with_external_data("out/", "./w.bin") | SYSTEM_FILES), mtime=0))
packed("tar_bz2", lambda: bz2.compress(tarred(with_external_data())))
packed("tar_xz", lambda: lzma.compress(tarred(with_external_data())))
packed("opset_7", lambda: plain(opset=7, ir_version=4).SerializeToString())


def saved(path, model, feeds, /, **outputs):
    path.write_bytes(model.SerializeToString())
    return Example(feeds, [(value.name, outputs[value.name]) for value in model.graph.output])


@form
def newest_opset(path):
    text = """g (float[2,4] x) => (float[2,512] y) {
        [product] a = Gemm(x, w)  [sin] b = Sin(a)  [relu] y = Relu(b) }"""
    model = parse(text, opset=onnx.defs.onnx_opset_version(), ir_version=onnx.IR_VERSION + 1, w=W)
    return saved(path, model, PLAIN.feeds, **dict(PLAIN.outputs))


def edited(name, **header):
    def register(edit):
        def pack():
            model = plain(**header)
            edit(model)
            return model.SerializeToString()

        packed(name, pack)

    return register


def _list_weight(model):
    model.graph.input.insert(0, helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, W.shape))


edited("ir3_weights_among_inputs", opset=8, ir_version=3)(_list_weight)
edited("ir9_weights_among_inputs")(_list_weight)


@edited("typed_weight_data")
def _(model):
    model.graph.initializer[0].CopyFrom(helper.make_tensor("w", onnx.TensorProto.FLOAT, W.shape, W.ravel()))


@edited("weight_listed_twice")
def _(model):
    model.graph.initializer.append(model.graph.initializer[0])


@edited("long_domain_name")
def _(model):
    model.opset_import[0].domain = model.graph.node[2].domain = "ai.onnx"


@edited("unsorted")
def _(model):
    model.graph.node.reverse()


@edited("unnamed_nodes")
def _(model):
    for node in model.graph.node:
        node.ClearField("name")


@edited("like_named_nodes")
def _(model):
    for node in model.graph.node:
        node.name = "layer"


@edited("stale_value_info")
def _(model):
    model.graph.value_info.append(helper.make_tensor_value_info("a", onnx.TensorProto.INT64, [7]))
    model.graph.value_info.append(helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, [9, 9]))
    model.graph.value_info.append(helper.make_tensor_value_info("gone", onnx.TensorProto.FLOAT, [1]))


@form
def sparse_initializers(path):
    model = parse("""g (float[2,4] x) => (float[2,4] y) {
        [add] a = Add(x, flat)  [sin] b = Sin(a)  [mul] y = Mul(b, grid) }""")
    for name, indices in {"flat": [1, 6], "grid": [[0, 1], [1, 2]]}.items():
        values = numpy_helper.from_array(np.array([3, 5], np.float32), name)
        positions = numpy_helper.from_array(np.array(indices))
        model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, positions, [2, 4]))
    dense = np.array([[0, 3, 0, 0], [0, 0, 5, 0]], np.float32)
    return saved(path, model, {"x": X}, y=np.sin(X + dense) * dense)


@form
def local_functions(path):
    text = """g (float[2,4] x) => (float[2,4] y) { [first] a = lib.Block<slope=0.5>(x)  [sin] b = Sin(a)
                                                   [second] y = lib.Block(b) }
        <domain: "lib", opset_import: ["": 18, "lib": 1]>
        Block <slope: float = 0.25> (a) => (y) { b = lib.Leak<by: float = @slope>(a)  y = Add(b, a) }
        <domain: "lib", opset_import: ["": 18]>
        Leak <by> (x) => (y) { y = LeakyRelu<alpha: float = @by>(x) }"""

    def block(x, slope):
        return np.where(x > 0, x, slope * x) + x

    return saved(path, parse(text, domains=["lib"]), {"x": X}, y=block(np.sin(block(X, 0.5)), 0.25))


def weight_in_function(location):
    text = """g (float[2,4] x) => (float[2,512] y) {
        [product] a = lib.Dense(x)  [sin] b = Sin(a)  [relu] y = Relu(b) }
        <domain: "lib", opset_import: ["": 18]>
        Dense (x) => (y) { w = Constant<value = float {0}>()  y = MatMul(x, w) }"""
    model = parse(text, domains=["lib"])
    tensor = model.functions[0].node[0].attribute[0].t
    tensor.CopyFrom(numpy_helper.from_array(W))
    data = move_out(tensor, location)
    return {"model.onnx": model.SerializeToString(), "w.bin": data}


packed("external_data_in_function", lambda: zipped(weight_in_function("w.bin")))


@form
def omitted_optionals(path):
    text = """g (float[2,4] x) => (float[2,4] y, float[2,1] spread)
        <float top = {1}, float[4] scale = {1, 1, 1, 1}> {
        [clip] a = Clip(x, "", top)  [sin] b = Sin(a)
        [norm] y, "", spread = LayerNormalization(b, scale) }"""
    b = np.sin(np.minimum(X, 1))
    spread = 1 / np.sqrt(b.var(-1, keepdims=True) + 1e-5)
    return saved(path, parse(text), {"x": X}, y=(b - b.mean(-1, keepdims=True)) * spread, spread=spread)


CHAIN = "[neg] a = Neg(x)  [sin] b = Sin(a)  [relu] y = Relu(b)"
CHAINED = np.maximum(np.sin(-X), 0)


@form
def output_is_input(path):
    model = parse(f"g (float[2,4] x) => (float[2,4] x, float[2,4] y) {{ {CHAIN} }}")
    return saved(path, model, {"x": X}, x=X, y=CHAINED)


@form
def output_is_constant(path):
    text = f"""g (float[2,4] x) => (int64[2] made, float[2,4] y, float[1] stored) <float[1] stored = {{7}}> {{
        [constant] made = Constant<value_ints = [3, 4]>()  {CHAIN} }}"""
    return saved(path, parse(text), {"x": X}, made=np.array([3, 4]), y=CHAINED, stored=np.float32([7]))


@form
def output_listed_twice(path):
    model = parse(f"g (float[2,4] x) => (float[2,4] y, float[2,4] a, float[2,4] y) {{ {CHAIN} }}")
    return saved(path, model, {"x": X}, y=CHAINED, a=-X)


@form
def unused_input(path):
    model = parse(f"g (int64[1] ignored, float[2,4] x) => (float[2,4] y) {{ {CHAIN} }}")
    return saved(path, model, {"ignored": np.array([1]), "x": X}, y=CHAINED)


@form
def nested_captures(path):
    text = """g (float[2,4] x, bool flag) => (float[2,4] y) <int64 turns = {3}, bool always = {1}> {
        [neg] a = Neg(x)
        [sin] b = Sin(a)
        [loop] y = Loop(turns, always, x) <body = body (int64 i, bool go, float[2,4] sum)
                                                    => (bool again, float[2,4] next) {
            again = Identity(go)
            step = If(flag) <then_branch = yes () => (float[2,4] t) { t = Add(a, b) },
                             else_branch = no () => (float[2,4] t) { t = Sub(a, b) }>
            next = Add(sum, step) }> }"""
    return saved(path, parse(text), {"x": X, "flag": np.array(True)}, y=X + 3 * (np.sin(-X) - X))


@form
def weight_shared_across_cut(path):
    text = """g (float[2,4] x) => (float[2,4] y) {
        [up] a = MatMul(x, w)  [sin] b = Sin(a)  [down] y = Gemm<transB = 1>(b, w) }"""
    return saved(path, parse(text, w=W), {"x": X}, y=np.sin(X @ W) @ W.T)


@form
def strings(path):
    text = f"""g (float[2,4] x, string[2] words) => (float[2,4] y, string[3] more)
        <string[1] end = {{"end"}}> {{
        {CHAIN}  [join] more = Concat<axis = 0>(words, end) }}"""
    feeds = {"x": X, "words": np.array(["one", "zw\u00f6lf"], object)}
    return saved(path, parse(text), feeds, y=CHAINED, more=np.array(["one", "zw\u00f6lf", "end"], object))


@form
def sequences(path):
    text = """g (float[2,4] x) => (float[2,4] y, seq(float[2,4]) both) <int64 last = {1}> {
        [neg] a = Neg(x)  [sin] b = Sin(a)  [pack] both = SequenceConstruct(a, b)
        [pick] c = SequenceAt(both, last)  [relu] y = Relu(c) }"""
    return saved(path, parse(text), {"x": X}, y=CHAINED, both=[-X, np.sin(-X)])


@form
def microsoft_operator(path):
    text = """g (float[2,4] x) => (float[2,2] y) {
        [gram] a = Gemm<transB = 1>(x, x)  [invert] b = com.microsoft.Inverse(a)  [sin] c = Sin(b)
        [relu] y = Relu(c) }"""
    expected = np.maximum(np.sin(np.linalg.inv(X @ X.T)), 0)
    return saved(path, parse(text, domains=["com.microsoft"]), {"x": X}, y=expected)


@form
def ml_operator(path):
    text = """g (float[2,4] x) => (float[2,4] y) {
        [neg] a = Neg(x)  [scale] b = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(a)  [sin] c = Sin(b)
        [relu] y = Relu(c) }"""
    return saved(path, parse(text, domains=["ai.onnx.ml"]), {"x": X}, y=np.maximum(np.sin((-X - 1) * 2), 0))


@form
def classifier_with_map_output(path):
    text = """g (float[2,4] x) => (seq(map(int64, float)) scores) {
        [neg] a = Neg(x)  [sin] b = Sin(a)
        [zip] scores = ai.onnx.ml.ZipMap<classlabels_int64s = [5, 6, 7, 8]>(b) }"""
    scores = [dict(zip([5, 6, 7, 8], row, strict=True)) for row in np.sin(-X)]
    return saved(path, parse(text, domains=["ai.onnx.ml"]), {"x": X}, scores=scores)


@form
def float64(path):
    x = X.astype(np.float64) + 1e-12
    model = parse(f"g (double[2,4] x) => (double[2,4] y) {{ {CHAIN} }}")
    return saved(path, model, {"x": x}, y=np.maximum(np.sin(-x), 0))


def assert_same(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        assert_same(np.float32(list(found.values())), np.float32(list(expected.values())))
    elif isinstance(expected, list):
        for one, other in zip(found, expected, strict=True):
            assert_same(one, other)
    elif expected.dtype.kind == "f":
        tolerance = 1e-14 if expected.dtype == np.float64 else 1e-4
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance, strict=True)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def npz(arrays, write=np.savez):
    buffer = io.BytesIO()
    write(buffer, **arrays)
    # NumPy stamps the time of day, and the fuzz must be repeatable.
    with zipfile.ZipFile(buffer) as archive:
        kind = zipfile.ZIP_STORED if write is np.savez else zipfile.ZIP_DEFLATED
        return zipped({name: archive.read(name) for name in archive.namelist()}, kind)
