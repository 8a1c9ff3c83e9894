"""Files that release 0.1.0 wrote. Never make them again with later code.

seamline optimize net.onnx --dim batch=1:2:4 --min-partition-size 1 --target sm86,sm89 -o .
"""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import seamline
from seamline.errors import GateError
from seamline.report.diff import compare
from seamline.report.files import write_reports
from seamline.report.reading import read_report
from seamline.runtime import load

HERE = Path(__file__).parent
OPTIONS = {
    "dims": {"batch": [1, 2, 4]},
    "min_partition_size": 1,
    "targets": ["sm86", "sm89"],
    "gates": {"no_regression_against": str(HERE / "report.json")},
}


@pytest.mark.parametrize("batch", [1, 3, 4])
def test_the_bundle_loads_and_gives_what_its_model_gives(batch):
    feeds = {"x": np.random.default_rng(batch).random((batch, 8), np.float32)}
    model = onnxruntime.InferenceSession(HERE / "net.onnx", providers=["CPUExecutionProvider"])
    with load(HERE / "bundle.zip", device="cpu") as session:
        np.testing.assert_allclose(session.run(feeds)["y"], model.run(None, feeds)[0], rtol=1e-6)


def test_the_report_opens_and_renders(tmp_path):
    write_reports(read_report(HERE), tmp_path)
    assert "2 engines hold" in (tmp_path / "summary.md").read_text()


@pytest.mark.usefixtures("one_job_process")
def test_the_report_is_a_baseline_that_the_same_job_meets(tmp_path):
    report = seamline.optimize(HERE / "net.onnx", tmp_path, OPTIONS)
    assert report.gates[0].passed
    assert compare(read_report(HERE), report).interface == ()


@pytest.mark.usefixtures("one_job_process")
def test_the_report_is_a_baseline_for_its_ranges_and_targets():
    with pytest.raises(GateError) as caught:
        seamline.plan(HERE / "net.onnx", None, OPTIONS | {"dims": {"batch": [1, 2, 3]}, "targets": ["sm89"]})
    assert caught.value.report.gates[0].actual == [
        "the range of 'batch' went from 1..4 to 1..3",
        "the target 'sm86' is gone",
    ]
