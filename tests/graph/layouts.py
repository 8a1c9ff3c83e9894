"""The same two samples in each layout that people keep.

Polygraphy 0.53.6 wrote polygraphy/ from them: `polygraphy run --onnxrt --save-inputs ... --save-outputs ...`.
"""

from pathlib import Path

import numpy as np
import onnx

from tests.graph.forms import npy, npz

POLYGRAPHY = Path(__file__).with_name("polygraphy")
MODEL = onnx.parser.parse_model(
    """
    <ir_version: 10, opset_import: ["" : 20]>
    main (float[rows, 4] x, int64[2] ids) => (float[rows, 4] y, int64[2] z) { y = Relu(x)  z = Neg(ids) }
    """
).SerializeToString()
FEEDS = [{"x": np.arange(8, dtype=np.float32).reshape(2, 4) * n, "ids": np.array([n, -n])} for n in (1, 2)]


def tensor(array, name=""):
    stored = array.astype(object) if array.dtype.kind == "U" else array
    return onnx.numpy_helper.from_array(stored, name).SerializeToString()


def _test_data(named):
    files = {"model.onnx": MODEL}
    for n, feeds in enumerate(FEEDS):
        # A name wins over the position.
        for k, name in enumerate(["ids", "x"] if named else ["x", "ids"]):
            files[f"test_data_set_{n}/input_{k}.pb"] = tensor(feeds[name], name if named else "")
        files[f"test_data_set_{n}/output_0.pb"] = tensor(feeds["x"], "y")
    return files


def _saved(pattern):
    return {path.name: path.read_bytes() for path in POLYGRAPHY.glob(pattern)}


LAYOUTS = {
    "npz": {f"case{n}.npz": npz(feeds) for n, feeds in zip((9, 10), FEEDS, strict=True)},
    "npy": {f"{n}/{name}.npy": npy(array) for n, feeds in enumerate(FEEDS) for name, array in feeds.items()},
    "named_tensors": _test_data(named=True),
    "unnamed_tensors": _test_data(named=False),
    "polygraphy_file": _saved("*.json"),
    "polygraphy_folder": _saved("iterations/*.json"),
    "mixed": {"a.npz": npz(FEEDS[0]), "b/x.npy": npy(FEEDS[1]["x"]), "b/input_1.pb": tensor(FEEDS[1]["ids"])},
}


def write_folder(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder
