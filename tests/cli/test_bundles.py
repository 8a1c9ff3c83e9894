import json

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from seamline.cli.bundles import register
from seamline.errors import InputError, OutOfProfileError
from tests.runtime import rigs
from tests.runtime.bundles import Part, cut_at_nonzero, make_bundle


@pytest.fixture(scope="module")
def cut(tmp_path_factory):
    return cut_at_nonzero(tmp_path_factory.mktemp("cut"))


@pytest.fixture
def inputs(tmp_path):
    np.savez_compressed(tmp_path / "in.npz", x=np.array([-1.0] * 8 + [1.0]))
    return tmp_path / "in.npz"


def seamline(*arguments):
    app = typer.Typer()
    register(app)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_run_saves_the_outputs_and_warns_outside_the_profile(cut, inputs, tmp_path):
    result = seamline(
        "run", cut.path, "--inputs", inputs, "-o", tmp_path / "new" / "out.npz", "--device", "cpu"
    )
    assert np.load(tmp_path / "new" / "out.npz")["y"].tolist() == [[16]]
    assert "[1, 1]" in result.stdout
    assert "outside the profile of p0" in result.stderr
    with pytest.raises(OutOfProfileError):
        seamline("run", cut.path, "-i", inputs, "--strict", "--device", "cpu")


def test_run_asks_for_inputs_and_never_overwrites_them(cut, inputs):
    with pytest.raises(InputError, match="an array for each of: x"):
        seamline("run", cut.path, "--device", "cpu")
    with pytest.raises(InputError, match="would overwrite"):
        seamline("run", cut.path, "-i", inputs, "-o", inputs)
    assert np.load(inputs)["x"].size == 9


def test_run_never_overwrites_the_bundle_in_a_jobs_folder(cut, inputs):
    with pytest.raises(InputError, match="would overwrite"):
        seamline("run", cut.path.parent, "-i", inputs, "-o", cut.path)


def test_bench_on_a_cpu_says_that_no_engine_ran(cut):
    result = json.loads(seamline("bench", cut.path, "--seconds", 0, "--device", "cpu", "--json").stdout)
    (timing,) = result["timings"]
    assert result["engines_executed"] is False
    assert 0 < timing["p50_ms"] <= timing["p99_ms"]
    assert "device_memory_bytes" not in timing


def test_bench_on_a_gpu_times_the_engines_and_their_onnx(cut, monkeypatch):
    rigs.simulated(monkeypatch).prepare(cut)
    _, engines, onnx = seamline("bench", cut.path, "--seconds", 0).stdout.splitlines()
    assert engines.startswith("tensorrt-rtx, CPUExecutionProvider")
    assert onnx.startswith("CPUExecutionProvider")


def test_bench_does_not_guess_an_unbounded_shape(tmp_path):
    made = make_bundle(tmp_path, [Part("g(float[n] x) => (float[n] y) { y = Neg(x) }")], ["y"])
    with pytest.raises(InputError, match="The shape of 'x' cannot be guessed"):
        seamline("bench", made.path, "--device", "cpu")
