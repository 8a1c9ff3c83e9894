import base64
import bz2
import gzip
import json
import lzma
import os
import re
import tarfile

import ml_dtypes
import numpy as np
import onnx
import pytest

from seamline.client.payload import dataset_payload
from seamline.errors import InvalidDatasetError, LimitError
from seamline.graph.sample_check import check_samples
from seamline.graph.samples import describe_samples, read_samples
from seamline.schema.config import PipelineConfig
from seamline.schema.tensor import Tensor
from tests.graph.forms import X, move_out, npy, npz, tarred, zipped
from tests.graph.layouts import FEEDS, LAYOUTS, POLYGRAPHY, tensor, write_folder
from tests.graph.running import CONFIG

INPUTS = (Tensor(name="x", dtype="float32", shape=("rows", 4)), Tensor(name="ids", dtype="int64", shape=(2,)))
SAVED = (POLYGRAPHY / "inputs.json").read_text()


def write(folder, data):
    (folder / "blob").write_bytes(data)
    return folder / "blob"


def as_sent(folder, files):
    return write(folder, b"".join(dataset_payload(write_folder(folder / "set", files)).chunks()))


def from_a_mac(files):
    system_files = {"set/.DS_Store": b"junk"} | {f"__MACOSX/set/._{name}": b"junk" for name in files}
    return {f"./set/{name}": data for name, data in files.items()} | system_files | {"set/._a.npz": b"junk"}


def from_windows(files):
    def shout(name):
        stem, suffix = name.rsplit(".", 1)
        return f"{stem}.{suffix.upper()}".replace("/", "\\")

    marked = {name: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") for name, data in files.items()}
    files = files | {name: data for name, data in marked.items() if name.endswith(".json")}
    return {f"set\\{shout(name)}": data for name, data in files.items()} | {"set\\desktop.ini": b"junk"}


PACKINGS = {
    "folder": lambda folder, files: write_folder(folder / "set", files),
    "sent_folder": as_sent,
    "zip": lambda folder, files: write(folder, zipped(files)),
    "tar.gz": lambda folder, files: write(folder, gzip.compress(tarred(files))),
    "tar.xz": lambda folder, files: write(folder, lzma.compress(tarred(files))),
}


def assert_holds_the_feeds(path):
    described = describe_samples(path, CONFIG)
    check_samples(described, INPUTS)
    samples = read_samples(path, INPUTS, CONFIG, described).samples
    assert [sample.name for sample in samples] == [sample.name for sample in described.samples]
    for sample, feeds in zip(samples, FEEDS, strict=True):
        assert list(sample.arrays) == list(feeds)
        for name, array in feeds.items():
            np.testing.assert_array_equal(sample.arrays[name], array, strict=True)


@pytest.mark.parametrize("saved", [dict, from_a_mac, from_windows])
@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_samples_however_it_is_packed(layout, packing, saved, tmp_path):
    assert_holds_the_feeds(PACKINGS[packing](tmp_path, saved(LAYOUTS[layout])))


@pytest.mark.parametrize("compress", [bytes, gzip.compress, bz2.compress])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_polygraphys_file_is_a_dataset_by_itself(encoding, compress, tmp_path):
    assert_holds_the_feeds(write(tmp_path, compress(SAVED.encode(encoding))))


def test_what_lies_beside_the_samples_is_named(tmp_path):
    path = write(tmp_path, zipped(LAYOUTS["named_tensors"] | {"README.md": b"Hello"}))
    unused = ("README.md", "model.onnx", "test_data_set_0/output_0.pb", "test_data_set_1/output_0.pb")
    assert describe_samples(path, CONFIG).unused_files == unused
    (note,) = read_samples(path, INPUTS, CONFIG).notes
    assert all(name in note for name in unused)


@pytest.mark.parametrize(
    "array",
    [
        np.array([1.5, -2], ml_dtypes.bfloat16),
        np.array([[True], [False]]),
        np.array(["a", "\u00e9"], object),
        np.array(3, np.float16),
        np.zeros((0, 2), np.uint8),
    ],
)
def test_a_tensor_file_keeps_its_type(array, tmp_path):
    path = write(tmp_path, zipped({"input_0.pb": tensor(array, "x")}))
    inputs = describe_samples(path, CONFIG).samples[0].arrays
    read = read_samples(path, inputs, CONFIG)
    np.testing.assert_array_equal(read.samples[0].arrays["x"], array, strict=True)
    assert read.notes == ()


@pytest.mark.parametrize(
    ("files", "names", "samples"),
    [
        (["a/x", "b/x"], ["x"], ["a", "b"]),
        (["a/x", "b/x"], ["a/x", "b/x"], ["sample"]),
        (["ids", "past/0/key"], ["ids", "past/0/key"], ["sample"]),
        (["a/x", "a/in/x", "b/x", "b/in/x"], ["x", "/in/x"], ["a", "b"]),
    ],
)
def test_the_model_tells_a_folder_from_a_slash_in_a_name(files, names, samples, tmp_path):
    path = write(tmp_path, zipped({f"{name}.npy": npy(X) for name in files}))
    read = read_samples(path, [Tensor(name=name, dtype="float32", shape=None) for name in names], CONFIG)
    assert [(s.name, list(s.arrays)) for s in read.samples] == [(sample, names) for sample in samples]


@pytest.mark.parametrize("version", [20, 45], ids=["Python 3.11.2", "Python 3.11.7"])
def test_the_keys_of_numpys_own_npz_are_never_folders(tmp_path, version):
    np.savez(path := tmp_path / "a.npz", **{"a/x": X, "b/x": X})
    before_the_version = rb"(?s)(PK\x03\x04|PK\x01\x02..)."
    path.write_bytes(re.sub(before_the_version, lambda found: found[1] + bytes([version]), path.read_bytes()))
    (sample,) = describe_samples(path, CONFIG).samples
    assert [array.name for array in sample.arrays] == ["a/x", "b/x"]


def external_tensor():
    proto = onnx.numpy_helper.from_array(X)
    move_out(proto, "data.bin")
    return proto.SerializeToString()


def saved_as(**value):
    return json.dumps([{"x": value}]).encode()


PICKLE = base64.b64encode(npy(np.array([{}], object))).decode()
STRAYS = {
    "cat.jpg": (b"\xff\xd8\xff", "cannot be read as samples"),
    "x.bin": (X.tobytes(), "cannot be read as samples"),
    "more.zip": (zipped({"b.npz": npz(FEEDS[0])}), "cannot be read as samples"),
    "feeds.pkl": (b"\x80\x04", "cannot be read as samples"),
    "x.pb": (tensor(X), "cannot be read as samples"),
    "numbers.json": (b'[{"x": [1, 2]}]', "not inputs as Polygraphy saves them"),
    "cut.json": (SAVED[:200].encode(), "cut off"),
    "deep.json": (b"[" * 100_000, "damaged"),
    "torch.json": (saved_as(tensor="UEs=", polygraphy_class="Tensor"), "pickle"),
    "objects.json": (saved_as(array=PICKLE, polygraphy_class="ndarray"), "pickled"),
    "objects.npy": (base64.b64decode(PICKLE), "pickled"),
    "input_0.pb": (onnx.numpy_helper.from_list([X]).SerializeToString(), "sequence"),
    "input_1.pb": (tensor(X)[:-3], "cut off"),
    "input_2.pb": (b"", "no ONNX tensor"),
    "input_3.pb": (external_tensor(), "another file"),
}


@pytest.mark.parametrize("packing", ["folder", "sent_folder", "zip"])
@pytest.mark.parametrize("name", STRAYS)
def test_a_file_that_is_no_sample_is_refused_by_name(name, packing, tmp_path):
    data, cause = STRAYS[name]
    with pytest.raises(InvalidDatasetError, match=f"'{name}'.*{cause}"):
        describe_samples(PACKINGS[packing](tmp_path, LAYOUTS["npz"] | {name: data}), CONFIG)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"input_0.pb": tensor(X), "input_2.pb": tensor(X)}, "input 'ids', and has the array 'input_2.pb'"),
        ({"input_0.pb": tensor(X), "input_1.pb": tensor(X, "x")}, "two arrays for the input 'x'"),
        ({"input_0.pb": tensor(X, "x"), "x.npy": npy(X)}, "'x' is given twice"),
        ({"a/output_0.pb": tensor(X)}, "no inputs, only 'a/output_0.pb'"),
        ({"out.json": (POLYGRAPHY / "outputs.json").read_bytes()}, "no inputs, only 'out.json'"),
    ],
)
def test_files_that_do_not_add_up_to_a_sample_are_refused(files, message, tmp_path):
    with pytest.raises(InvalidDatasetError, match=message):
        read_samples(write(tmp_path, zipped(files)), INPUTS, CONFIG)


def test_polygraphys_outputs_are_no_dataset():
    with pytest.raises(InvalidDatasetError, match="--save-outputs"):
        describe_samples(POLYGRAPHY / "outputs.json", CONFIG)


@pytest.mark.parametrize("target", ["set/case9.npz", "set"])
def test_a_link_in_a_folder_is_refused_here_and_by_the_client(target, tmp_path):
    folder = write_folder(tmp_path / "set", LAYOUTS["npz"])
    (folder / "more.npz").symlink_to(tmp_path / target)
    for read in (dataset_payload, lambda path: describe_samples(path, CONFIG)):
        with pytest.raises(InvalidDatasetError, match=r"'more\.npz' is a link"):
            read(folder)


def test_a_link_in_an_archive_is_refused(tmp_path):
    link = tarfile.TarInfo("b.npz")
    link.type, link.linkname = tarfile.SYMTYPE, "case9.npz"
    with pytest.raises(InvalidDatasetError, match=r"'b\.npz' is a link"):
        describe_samples(write(tmp_path, tarred(LAYOUTS["npz"] | {link: b""})), CONFIG)


def test_a_name_that_is_not_unicode_can_be_described(tmp_path):
    folder = write_folder(tmp_path, {os.fsdecode(b"caf\xe9.npz"): npz(FEEDS[0])})
    assert "caf" in describe_samples(folder, CONFIG).model_dump_json()


@pytest.mark.parametrize(
    "limit", [{"max_samples": 1}, {"max_unpacked_bytes": 100}, {"max_archive_members": 1}]
)
@pytest.mark.parametrize("packing", ["folder", "zip", "tar.gz"])
@pytest.mark.parametrize("layout", ["npy", "named_tensors", "polygraphy_file"])
def test_the_limits_hold_for_each_layout(layout, packing, limit, tmp_path):
    with pytest.raises(LimitError, match=f"SEAMLINE_{next(iter(limit)).upper()}"):
        describe_samples(PACKINGS[packing](tmp_path, LAYOUTS[layout]), PipelineConfig(**limit))


def test_compressed_system_files_count_against_the_limit(tmp_path):
    path = write(tmp_path, gzip.compress(tarred(LAYOUTS["npz"] | {".DS_Store": bytes(10**7)})))
    with pytest.raises(LimitError, match="SEAMLINE_MAX_UNPACKED_BYTES"):
        describe_samples(path, PipelineConfig(max_unpacked_bytes=10**6))
