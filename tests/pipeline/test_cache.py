"""What the pipeline reuses, and that each ingredient of a key makes a miss."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import seamline
from seamline.backends.tensorrt.backend import TensorRTRtx
from seamline.pipeline.build.engines import EngineBuilder
from tests.pipeline.harness import noise, parse
from tests.pipeline.test_repair import RESIZED_RECURRENCE

LAYERS = """m (float[N,16] x) => (float[N,16] y) {
    [first] h = MatMul(x, w1) [leak] a = LeakyRelu<alpha=0.1>(h) [s] s = Sin(a)
    [second] y = MatMul(s, w2) }"""
OPTIONS = {"targets": ["sm86"], "dims": {"N": [1, 2, 4]}, "exclude_ops": ["Sin"], "min_partition_size": 1}
LENGTHS = {"targets": ["sm86"], "dims": {"L": [2, 4, 8]}, "min_partition_size": 1}


class Folder:
    def __init__(self, path):
        self.path = path

    def get(self, key, into):
        return (self.path / key).exists() and bool(shutil.copyfile(self.path / key, into))

    def put(self, key, source):
        shutil.copyfile(source, self.path / key)


@pytest.fixture
def cache(tmp_path):
    return Folder(tmp_path)


def layers(text=LAYERS, opset=18, **weights):
    return parse(text, opset, **{"w1": noise(16, 16), "w2": noise(16, 16, seed=1), **weights})


def reused(pipeline, cache, model=None, **options):
    return pipeline(model or layers(), cache=cache, **OPTIONS | options).report.reused


def test_new_names_and_doc_strings_build_nothing(pipeline, cache):
    assert reused(pipeline, cache) == ()
    renamed = layers(LAYERS.replace("[first] h", "[other] hidden").replace("(h)", "(hidden)"))
    renamed.doc_string = renamed.graph.node[0].doc_string = "Retold."
    assert reused(pipeline, cache, renamed) == ("p0", "p2")


@pytest.mark.parametrize(
    ("model", "kept"),
    [
        (layers(w2=noise(16, 16, seed=2)), ("p0",)),
        (layers(LAYERS.replace("0.1", "0.2")), ("p2",)),
        (layers(LAYERS.replace("LeakyRelu", "Elu")), ("p2",)),
        (layers(LAYERS.replace("MatMul(s, w2)", "MatMul(s, w1)")), ("p0",)),
        (layers(LAYERS.replace(" y", " out")), ("p0",)),
        (layers(opset=17), ()),
    ],
    ids=["weight", "attribute", "operator", "edge", "bound name", "opset"],
)
def test_a_changed_layer_builds_its_own_engine_only(pipeline, cache, model, kept):
    reused(pipeline, cache)
    assert reused(pipeline, cache, model) == kept


@pytest.mark.parametrize(
    "change",
    [
        {"dims": {"N": [1, 3, 4]}},
        {"profiles": [{"dims": {"N": 9}}]},
        {"precision": "fp16"},
        {"tf32": True},
        {"targets": ["sm89"]},
        {"backend_options": {"optimization_level": 1}},
    ],
    ids=str,
)
def test_an_option_that_shapes_the_engine_is_a_miss(pipeline, cache, change):
    reused(pipeline, cache)
    assert reused(pipeline, cache, **change) == ()


CHANGES = {
    "another TensorRT": (TensorRTRtx, "version", classmethod(lambda _: "99")),
    "another GPU or plugin": (EngineBuilder, "environment", ["other"]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_toolchain_is_a_miss(pipeline, cache, monkeypatch, change):
    reused(pipeline, cache)
    assert repair_builds(pipeline, cache) > 0
    monkeypatch.setattr(*CHANGES[change])
    assert reused(pipeline, cache) == ()
    assert repair_builds(pipeline, cache) > 0


JOB = """
import json, sys, tempfile
from pathlib import Path
from seamline.pipeline.build.local import LocalBuilder
from seamline.schema.config import PipelineConfig
from tests.pipeline.harness import Pipeline
from tests.pipeline.test_cache import Folder, repair_builds, reused

with LocalBuilder(PipelineConfig()) as builder, tempfile.TemporaryDirectory() as work:
    pipeline, cache = Pipeline(builder, work), Folder(Path(sys.argv[1]))
    print(json.dumps([bool(reused(pipeline, cache)), repair_builds(pipeline, cache) == 0]))
"""


def test_a_change_of_seamlines_code_is_a_miss_and_a_change_of_its_place_is_not(pipeline, cache, tmp_path):
    package = shutil.copytree(Path(seamline.__file__).parent, tmp_path / "copy" / "seamline")

    def hits_of_the_copy():
        paths = os.pathsep.join(map(str, (package.parent, Path(__file__).parents[2])))
        environment = os.environ | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
        return json.loads(subprocess.check_output([sys.executable, "-c", JOB, cache.path], env=environment))

    reused(pipeline, cache)
    repair_builds(pipeline, cache)
    assert hits_of_the_copy() == [True, True]
    with (package / "backends" / "tensorrt" / "compile.py").open("a") as source:
        source.write("# Mended.\n")
    assert hits_of_the_copy() == [False, False]


def repair_builds(pipeline, cache, model=RESIZED_RECURRENCE, **options):
    result = pipeline(model, cache=cache, **LENGTHS | options)
    (repair,) = result.report.repairs
    assert (result.output / repair.reproducer).exists()
    assert result.report.verification.outcome == "passed"
    return repair.builds


def changed(edit):
    model = type(RESIZED_RECURRENCE)()
    model.CopyFrom(RESIZED_RECURRENCE)
    edit(model.graph)
    return model


def test_a_retrained_model_goes_straight_to_the_good_plan(pipeline, cache):
    def retrain(graph):
        graph.initializer[0].raw_data = np.float32([1, 2, 3, 4]).tobytes()

    def restructure(graph):
        graph.node[-1].attribute[0].s = b"nearest"

    assert repair_builds(pipeline, cache) > 0
    assert repair_builds(pipeline, cache, changed(retrain)) == 0
    assert repair_builds(pipeline, cache, changed(restructure)) > 0
    assert repair_builds(pipeline, cache, dims={"L": [2, 4, 9]}) > 0
    assert repair_builds(pipeline, cache, rewrite=False) > 0
