import copy

import onnx
import pytest

import seamline
from seamline.errors import GateError, InvalidModelError
from tests.pipeline.harness import parse

MODEL = "m (float[N,4] x) => (float[N,4] y) { [a] a = Relu(x) [s] y = Sin(a) }"
REPORTS = {"report.json", "report.html", "junit.xml", "summary.md"}


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_optimize_writes_the_artifacts_and_changes_nothing_that_it_was_given(tmp_path):
    model = parse(MODEL)
    options = {
        "shapes": {"x": {"min": [1, 4], "max": [8, 4]}},
        "exclude_ops": ["Sin"],
        "min_partition_size": 1,
    }
    before = model.SerializeToString(), copy.deepcopy(options)
    (tmp_path / "triton.zip").write_text("from an earlier job")
    (tmp_path / "notes.txt").write_text("the user's own")
    progress = []

    report = seamline.optimize(model, tmp_path, options, on_progress=progress.append)

    assert (model.SerializeToString(), options) == before
    assert (report.summary.engines, report.provisional) == (1, False)
    assert names(tmp_path) == REPORTS | {"bundle.zip", "partitioned.onnx", "notes.txt"}
    assert [each.fraction for each in progress] == sorted(each.fraction for each in progress)
    assert {"load", "partition", "build", "verify", "package"} <= {each.stage for each in progress}
    onnx.checker.check_model(tmp_path / "partitioned.onnx", full_check=True)


def test_a_plan_writes_only_reports_and_a_failed_gate_keeps_them(tmp_path):
    options = {
        "dims": {"N": 2},
        "backend": "static-shape",
        "gates": {"no_fallback_ops": ["Sin"]},
        "exclude_ops": ["Sin"],
    }
    with pytest.raises(GateError) as caught:
        seamline.plan(parse(MODEL), tmp_path, options)
    assert caught.value.report.provisional
    assert names(tmp_path) == REPORTS


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InvalidModelError, match=r"nowhere\.onnx"):
        seamline.plan(tmp_path / "nowhere.onnx")


def test_one_dict_serves_ten_jobs_and_no_option_leaks_into_the_next(pipeline):
    shapes = {"x": {"min": [1, 4], "opt": [2, 4], "max": [8, 4]}}
    before = copy.deepcopy(shapes)
    for number in range(10):
        excluded = ["Sin"] * (number % 2)
        result = pipeline(MODEL, kind="plan", shapes=shapes, exclude_ops=excluded, min_partition_size=1)
        assert list(result.reasons) == ["s"] * (number % 2)
    assert shapes == before
