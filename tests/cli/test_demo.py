import json
import subprocess
import sys
from pathlib import Path

from tests.service import TIMEOUT

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


def test_the_demo_builds_engines_on_both_sides_of_a_node_that_tensorrt_refuses(tmp_path):
    result = subprocess.run([sys.executable, DEMO, tmp_path], capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "artifacts" / "report.json").read_text())
    assert [part["executor"] for part in report["partitions"]] == [
        "tensorrt-rtx",
        "onnxruntime",
        "tensorrt-rtx",
    ]
    assert report["verification"]["outcome"] == "passed"
    assert report["summary"]["verdict"] in result.stdout
