import json

import onnx

from tests.cli.commands import seamline
from tests.pipeline.harness import parse


def test_a_job_fills_the_cache_and_the_command_shows_and_clears_it(tmp_path, cache_folder):
    onnx.save(parse("m (float[4] x) => (float[4] y) { y = Relu(x) }"), tmp_path / "net.onnx")
    plan = ("plan", tmp_path / "net.onnx", "--backend", "static-shape")
    assert "Reusing" not in seamline(*plan).stderr
    assert "Reusing an earlier run's result" in seamline(*plan).stderr

    (entry,) = cache_folder.iterdir()
    assert json.loads(seamline("cache", "--json").stdout) == {
        "folder": str(cache_folder),
        "files": 1,
        "bytes": entry.stat().st_size,
        "max_bytes": 10 * 2**30,
    }
    seamline("cache", "clear")
    assert not entry.exists()


def test_settings_name_the_folder_and_the_limit(tmp_path):
    shown = seamline(
        "cache", SEAMLINE_CACHE_DIR=str(tmp_path / "new"), SEAMLINE_MAX_CACHE_BYTES="2048"
    ).stdout
    assert shown.splitlines() == [f"Folder: {tmp_path / 'new'}", "Size:   0 B in 0 files", "Limit:  2 KiB"]
    assert not (tmp_path / "new").exists()
