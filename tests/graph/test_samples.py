import gzip
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from seamline.errors import InvalidDatasetError, LimitError
from seamline.graph.sample_check import check_samples
from seamline.graph.samples import describe_samples, read_samples
from seamline.schema.config import PipelineConfig
from seamline.schema.tensor import Tensor
from tests.graph.forms import X, npy, npz, zipped
from tests.graph.running import CONFIG

IDS = np.array([1, 2])
GOOD = {"x": X, "ids": IDS}
INPUTS = (Tensor(name="ids", dtype="int64", shape=("n",)), Tensor(name="x", dtype="float32", shape=("n", 4)))


@pytest.fixture
def stored(tmp_path):
    def store(content):
        (tmp_path / "blob").write_bytes(content if isinstance(content, bytes) else npz(content))
        return tmp_path / "blob"

    return store


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_one_npz_is_one_sample(write, stored):
    path = stored(npz(GOOD, write))
    (described,) = describe_samples(path, CONFIG).samples
    assert [(a.name, a.dtype, a.shape) for a in described.arrays] == [
        ("x", "float32", (2, 4)),
        ("ids", "int64", (2,)),
    ]
    read = read_samples(path, INPUTS, CONFIG)
    assert (list(read.samples[0].arrays), read.notes) == (["ids", "x"], ())
    np.testing.assert_array_equal(read.samples[0].arrays["x"], X, strict=True)


def test_a_zip_of_samples_is_read_in_natural_order_without_its_system_files(stored):
    members = {f"set\\case{number}.npz": npz({"x": X, "ids": IDS * number}) for number in (10, 2)}
    path = stored(zipped(members | {"__MACOSX/set/._case2.npz": b"junk", "README.md": b"Hello"}))
    samples = read_samples(path, INPUTS, CONFIG).samples
    assert [(s.name, s.arrays["ids"][0]) for s in samples] == [("set/case2.npz", 2), ("set/case10.npz", 10)]


@pytest.mark.parametrize("name", ["/encoder/x:0", "../x", "x.npz", "gr\u00f6\u00dfe"])
def test_an_input_may_be_named_like_a_path(name, stored):
    read = read_samples(stored({name: X}), [Tensor(name=name, dtype="float32", shape=None)], CONFIG)
    assert list(read.samples[0].arrays) == [name]


@pytest.mark.parametrize(
    ("given", "dtype", "expected", "noted"),
    [
        (np.int32([1, -2]), "int64", np.int64([1, -2]), True),
        (np.int64([1, 255]), "uint8", np.uint8([1, 255]), True),
        (np.float64([0.1, -np.inf]), "float32", np.float32([0.1, -np.inf]), True),
        (np.array(3), "float32", np.array(3, np.float32), True),
        (np.int64([0, 1]), "bool", np.array([False, True]), True),
        (np.float32([1.5]), "bfloat16", np.array([1.5], ml_dtypes.bfloat16), True),
        (np.array(["a", "\u00e9"]), "string", np.array(["a", "\u00e9"], object), False),
        (np.array([b"a"]), "string", np.array(["a"], object), False),
        (np.asfortranarray(X).astype(">f4"), "float32", X, False),
        (np.zeros((0, 4), np.float32), "optional<float32>", np.zeros((0, 4), np.float32), False),
    ],
)
def test_an_array_becomes_the_inputs_type(given, dtype, expected, noted, stored):
    read = read_samples(stored({"x": given}), [Tensor(name="x", dtype=dtype, shape=None)], CONFIG)
    np.testing.assert_array_equal(read.samples[0].arrays["x"], expected, strict=True)
    assert read.samples[0].arrays["x"].flags.c_contiguous
    assert read.notes == (
        (f"The samples' 'x' was converted from {given.dtype} to {dtype}.",) if noted else ()
    )


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        (np.int64([2**31]), "int32"),
        (np.int64([-1]), "uint64"),
        (np.int64([2]), "bool"),
        (np.int64([2**24 + 1]), "float32"),
        (np.array(1e39), "float32"),
        (np.array([b"\xff"]), "string"),
    ],
)
def test_a_conversion_that_loses_a_value_is_refused(given, dtype, stored):
    with pytest.raises(InvalidDatasetError, match=f"'x' is .* cannot become the model's {dtype}"):
        read_samples(stored({"x": given}), [Tensor(name="x", dtype=dtype, shape=None)], CONFIG)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "no array for the input 'ids'"),
        (GOOD | {"idz": IDS}, "the array 'idz'.*Did you mean 'ids'"),
        (GOOD | {"x": X[0]}, "'x'.*rank 1 for rank 2. Add the batch dimension"),
        (GOOD | {"x": X[:, :3]}, "'x'.*Dimension 1 must be 4"),
        (GOOD | {"ids": X[:, 0]}, "'ids' is float32, and the model takes int64"),
    ],
)
def test_a_misfit_is_refused_by_name_from_the_description_and_on_reading(arrays, message, stored):
    path = stored(zipped({"good.npz": npz(GOOD), "odd.npz": npz(arrays)}))
    with pytest.raises(InvalidDatasetError, match=f"'odd.npz'.*{message}"):
        check_samples(describe_samples(path, CONFIG), INPUTS)
    with pytest.raises(InvalidDatasetError, match=message):
        read_samples(path, INPUTS, CONFIG)


BAD_FILES = {
    "pickle": (npz({"x": np.array([{}], object)}), "'x.npy' holds pickled"),
    "records": (npz({"x": np.zeros(1, "i4,f4")}), "the array 'x' has the type"),
    "npy": (npy(X), "single NumPy array"),
    "zeros": (gzip.compress(bytes(10**6)), "filled with zeros"),
    "empty": (b"", "is empty"),
    "no_arrays": (zipped({}), "is empty"),
    "images": (zipped({"cat.jpg": b""}), r"holds 'cat\.jpg'"),
    "checkpoint": (zipped({"archive/data.pkl": b""}), "PyTorch checkpoint"),
    "cut_off": (npz(GOOD)[:-30], "cut off"),
    "short_array": (zipped({"x.npy": npy(X)[:-4]}), "'x.npy' is cut off"),
    "flipped_byte": (npz(GOOD).replace(X.tobytes(), bytes(X.nbytes)), "'x.npy' is cut off or damaged"),
    "bad_member": (zipped({"a.npz": b"junk"}), r"'a\.npz' is cut off or damaged"),
    "climbing": (zipped({"../a.npz": npz(GOOD)}), "climbs out"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_refused_at_upload(name, stored):
    content, message = BAD_FILES[name]
    with pytest.raises(InvalidDatasetError, match=message):
        describe_samples(stored(content), CONFIG)


@pytest.mark.parametrize(
    "limit",
    [
        {"max_samples": 1},
        {"max_unpacked_bytes": 100_000},
        {"max_archive_members": 1},
        {"max_upload_bytes": 9},
    ],
)
def test_each_limit_names_its_setting(limit, stored):
    sample = npz({"x": np.zeros(10_000)}, np.savez_compressed)
    with pytest.raises(LimitError, match=f"SEAMLINE_{next(iter(limit)).upper()}"):
        describe_samples(stored(zipped({"a.npz": sample, "b.npz": sample})), PipelineConfig(**limit))


def test_the_check_of_descriptions_loads_no_native_library():
    code = (
        "import sys, seamline.graph.sample_check; sys.exit('numpy' in sys.modules or 'onnx' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
