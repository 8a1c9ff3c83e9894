import ml_dtypes
import numpy as np
import pytest

from seamline.errors import InputError
from seamline.graph.types import DTYPES
from seamline.runtime.feeds import conform, numpy_dtype, read_arrays, write_arrays
from seamline.schema.tensor import Tensor


def fed(dtype, value, shape=None):
    return conform([Tensor(name="x", dtype=dtype, shape=shape)], {"x": value})["x"]


def test_every_type_of_a_manifest_has_its_numpy_type():
    assert {name: numpy_dtype(name) for name in DTYPES} == {
        name: kind.numpy() for name, kind in DTYPES.items()
    }
    assert numpy_dtype("sequence<float32>") is numpy_dtype("unknown") is None


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        ("float32", np.array([0.5, np.inf]), [0.5, np.inf]),
        ("float32", np.array([1, 2], ">f4"), [1, 2]),
        ("float32", np.arange(4, dtype=np.float32).reshape(2, 2).T, [[0, 2], [1, 3]]),
        ("int64", np.array([1, 2], np.int32), [1, 2]),
        ("int32", 3, 3),
        ("bool", [0, 1], [False, True]),
        ("bfloat16", [1.5], [1.5]),
        ("string", np.array([b"a"]), ["a"]),
    ],
)
def test_arrays_as_people_make_them_are_converted(dtype, value, expected):
    result = fed(dtype, value)
    assert (result.dtype, result.tolist(), result.flags.c_contiguous) == (numpy_dtype(dtype), expected, True)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("int64", [1.5]),
        ("uint8", [-1]),
        ("bool", [2]),
        ("float16", [1e6]),
        ("float32", ["1"]),
        ("string", [1]),
        ("float32", [1j]),
    ],
)
def test_a_conversion_that_would_change_a_value_is_refused(dtype, value):
    with pytest.raises(InputError, match=f"'x' must be {dtype}"):
        fed(dtype, value)


def test_wrong_names_and_shapes_are_explained():
    inputs = [Tensor(name="input_ids", dtype="int64", shape=("batch", 2))]
    with pytest.raises(InputError, match="Did you mean 'input_ids'"):
        conform(inputs, {"input_id": [[1, 2]]})
    with pytest.raises(InputError, match="also needs 'input_ids'"):
        conform(inputs, {})
    with pytest.raises(InputError, match=r"shape \[1, 3\], and must be \[batch, 2\]"):
        conform(inputs, {"input_ids": [[1, 2, 3]]})


def test_any_name_and_type_survives_a_file(tmp_path):
    arrays = {
        "file": np.array(1.5),
        "/a/b:0.npy": np.array(["é", ""], object),
        "allow_pickle": np.array([1.5, -2], ml_dtypes.bfloat16),
    }
    write_arrays(tmp_path / "a.npz", arrays)
    inputs = [
        Tensor(name=n, dtype=t, shape=None)
        for n, t in zip(arrays, ("float64", "string", "bfloat16"), strict=True)
    ]
    read = conform(inputs, read_arrays(tmp_path / "a.npz"))
    assert {name: a.tolist() for name, a in read.items()} == {name: a.tolist() for name, a in arrays.items()}


def test_sequences_and_maps_are_saved_item_by_item(tmp_path):
    write_arrays(tmp_path / "a.npz", {"scores": [{"cat": 0.25, "dog": 0.75}], "q": [np.ones(1), np.ones(2)]})
    read = np.load(tmp_path / "a.npz")
    assert read["scores/0"].tolist() == [("cat", 0.25), ("dog", 0.75)]
    assert read["q/1"].tolist() == [1, 1]


def test_a_pickle_is_not_loaded(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}], object))
    with pytest.raises(InputError, match="cannot be read"):
        read_arrays(tmp_path / "a.npz")
