import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import onnx

from tests.pipeline.harness import parse

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"
MODEL = "m (float[4] x) => (float[4] y) { [a] a = Relu(x) [b] b = Add(a, x) [c] c = Sin(b) [d] y = Relu(c) }"


def test_the_backend_in_the_docs_installs_and_compiles(tmp_path):
    for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        (tmp_path / name).write_text(text)
    install = [
        "install",
        "--quiet",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        "site",
        ".",
    ]
    subprocess.run([sys.executable, "-m", "pip", *install], cwd=tmp_path, check=True)
    (tmp_path / "tally.py").unlink()
    onnx.save(parse(MODEL), tmp_path / "m.onnx")
    options = {"backend": "tally", "backend_options": {"max_nodes": 1}, "min_partition_size": 1}
    (tmp_path / "options.json").write_text(json.dumps(options))

    command = [
        sys.executable,
        "-m",
        "seamline",
        "optimize",
        "m.onnx",
        "-o",
        "out",
        "--options",
        "options.json",
    ]
    subprocess.run(
        command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")}, check=True
    )

    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert {each["node"]: each["reason"] for each in report["fallbacks"]} == {
        "a": "vetoed",
        "b": "vetoed",
        "c": "unsupported",
    }
    assert report["partitions"][1]["metadata"] == {"kernels": 1}
    assert zipfile.ZipFile(tmp_path / "out" / "bundle.zip").read("engines/p1.engine") == b"Relu"
