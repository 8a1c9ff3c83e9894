"""Small models on disk."""

import numpy as np
import onnx
import onnx.parser

GAPPED = """
<ir_version: 9, opset_import: ["": 18]>
gapped (float[batch, 8] x) => (float[found, 8] y) <float zero = {0}, int64[1] flat = {-1}> {
    [first] a = MatMul (x, w)
    [strength] m = ReduceMax <keepdims = 0> (a, flat)
    [threshold] good = Greater (m, zero)
    [find] places = NonZero (good)
    [flatten] indices = Reshape (places, flat)
    [pick] picked = Gather (a, indices)
    [second] b = MatMul (picked, w)
    [squash] y = Tanh (b)
}
"""
FLAGS = ("--dim", "batch=1:2:4", "--min-partition-size", "1")
OPTIONS = {"dims": {"batch": [1, 2, 4]}, "min_partition_size": 1}


def save_gapped(path, *, ballast=0, seed=0, **saving):
    """Work on both sides of a NonZero. `ballast` adds about that many bytes of an unused weight."""
    model, random = onnx.parser.parse_model(GAPPED), np.random.default_rng(seed)
    for name, shape in {"w": (8, 8), **({"ballast": ballast // 4} if ballast else {})}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.random(shape, np.float32), name))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path, **saving)
    return path


def save_with_external_data(path, location="weights.bin", **more):
    return save_gapped(path, save_as_external_data=True, location=location, size_threshold=100, **more)
