import gzip
import hashlib
import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import seamline
from seamline.backends import registry
from seamline.errors import GateError, InvalidModelError
from seamline.pipeline.entry.process import Runner
from tests.pipeline.harness import noise, parse

pytestmark = pytest.mark.usefixtures("one_job_process")

MODEL = "m (float[2,64] x) => (float[2,64] y) { [a] a = MatMul(x, w) [b] b = Tanh(a) [c] y = Sin(b) }"
OPTIONS = {"min_partition_size": 1}
# These cut the model and build nothing, which is quick.
PLAN = OPTIONS | {"kind": "plan", "backend": "static-shape"}


def save(path, seed=0, **how):
    path.parent.mkdir(exist_ok=True)
    onnx.save(parse(MODEL, w=noise(64, 64, seed=seed)), path, **how)
    return path


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "model" / "net.onnx")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def plugin(tmp_path, monkeypatch, one_job_process):
    # Only a new child has this folder on its path, and sees an edit.
    monkeypatch.setattr("seamline.local.library.Runner", Runner)
    folder = shutil.copytree(Path(__file__).parents[1] / "pipeline" / "plugin", tmp_path / "plugin")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "faulty_backend", raising=False)
    registry.available.cache_clear()
    yield folder / "faulty_backend.py"
    registry.available.cache_clear()
    sys.modules.pop("faulty_backend", None)


def is_reused(report):
    return "reuse" in report.timings


def artifacts(report, folder):
    return {name: (folder / name).read_bytes() for name in report.artifact_bytes}


def test_a_second_run_gets_the_first_one_s_artifacts_whatever_became_of_them(model, out, tmp_path):
    first = seamline.optimize(model, out, OPTIONS)
    made = artifacts(first, out)
    assert first.source_sha256 == hashlib.sha256(model.read_bytes()).hexdigest()
    assert (is_reused(first), first.reused, set(made)) == (False, (), {"bundle.zip", "partitioned.onnx"})
    for name in ("renamed.onnx", "again.onnx"):
        with (out / "bundle.zip").open("r+b") as bundle:
            bundle.write(b"edited")
        later = seamline.optimize(shutil.copy(model, tmp_path / name), out, OPTIONS)
        assert (is_reused(later), later.reused, later.model_name) == (True, ("p0",), name)
        assert artifacts(later, out) == made
        assert later.verification == first.verification
        assert seamline.Report.model_validate_json((out / "report.json").read_bytes()) == later


def test_other_options_reuse_the_engine_and_a_damaged_artifact_is_made_again(model, out, cache_folder):
    seamline.optimize(model, out, OPTIONS)
    max(cache_folder.iterdir(), key=lambda path: path.read_bytes().startswith(b"PK")).write_bytes(b"PK")
    for options in (OPTIONS, OPTIONS | {"seed": 1}):
        report = seamline.optimize(model, out, options)
        assert (is_reused(report), report.reused) == (False, ("p0",))
        assert zipfile.ZipFile(out / "bundle.zip").testzip() is None


@pytest.mark.parametrize("form", ["file", "folder", "compressed"])
def test_weights_beside_the_model_count(tmp_path, out, form):
    given = path = save(tmp_path / "model" / "net.onnx", save_as_external_data=True, location="weights")
    if form == "folder":
        given = path.parent
    elif form == "compressed":
        (given := path.with_suffix(".gz")).write_bytes(gzip.compress(path.read_bytes()))
    assert [is_reused(seamline.optimize(given, out, PLAN)) for _ in range(2)] == [False, True]
    weights = path.with_name("weights")
    before = weights.stat()
    weights.write_bytes(noise(64, 64, seed=1).tobytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not is_reused(seamline.optimize(given, out, PLAN))
    weights.unlink()
    with pytest.raises(InvalidModelError, match="'weights'"):
        seamline.optimize(given, out, PLAN)


def test_a_folder_of_samples_counts_even_when_it_is_the_output_folder(model, out):
    def reused():
        return is_reused(seamline.optimize(model, out, PLAN, samples=out))

    (out / "more").mkdir(parents=True)
    np.savez(out / "more" / "0.npz", x=noise(2, 64))
    assert [reused(), reused()] == [False, True]
    np.savez(out / "more" / "0.npz", x=noise(2, 64, seed=1))
    assert not reused()


def test_settings_and_the_contents_of_native_libraries_count(model, out, tmp_path, monkeypatch):
    def reused():
        return is_reused(seamline.optimize(model, out, PLAN))

    (library := tmp_path / "plugins.so").write_bytes(b"one")
    monkeypatch.setenv("SEAMLINE_TENSORRT_PLUGINS", json.dumps([str(library)]))
    assert [reused(), reused()] == [False, True]
    library.write_bytes(b"two")
    assert not reused()
    monkeypatch.setenv("SEAMLINE_MAX_FOLD_BYTES", "1")
    assert not reused()


def test_repairs_serve_a_retrained_model_until_the_backend_s_source_changes(model, out, plugin):
    def run(seed):
        options = OPTIONS | {"backend": "faulty", "backend_options": {"together": ["Tanh"]}}
        report = seamline.optimize(save(model, seed), out, options)
        (repair,) = report.repairs
        return repair.builds > 0, len(report.reused)

    assert [run(0), run(1)] == [(True, 0), (False, 1)]
    plugin.write_text(plugin.read_text() + "# edited\n")
    assert run(1) == (True, 0)


def test_gates_are_evaluated_against_what_the_baseline_says_now(model, out, tmp_path):
    def set_baseline(**options):
        seamline.optimize(model, tmp_path / "baseline", PLAN | options)

    options = PLAN | {
        "exclude_ops": ["MatMul"],
        "gates": {"no_regression_against": str(tmp_path / "baseline")},
    }
    set_baseline()
    for reused in (False, True):
        with pytest.raises(GateError, match="accelerated work fell") as caught:
            seamline.optimize(model, out, options)
        assert is_reused(caught.value.report) == reused
    set_baseline(exclude_ops=["MatMul"])
    report = seamline.optimize(model, out, options)
    assert (is_reused(report), [gate.passed for gate in report.gates]) == (True, [True])


def test_a_reused_result_has_its_own_labels(model, out):
    reports = [seamline.optimize(model, out, PLAN, labels={"commit": commit}) for commit in ("a1", "b`2")]
    assert [(is_reused(each), each.labels["commit"]) for each in reports] == [(False, "a1"), (True, "b`2")]
    assert "`` commit=b`2 ``" in (out / "summary.md").read_text()


def test_a_result_is_not_kept_when_the_model_changed_during_the_job(model, out):
    original = model.read_bytes()

    def retrain(progress):
        if progress.stage == "load":
            save(model, seed=1)

    seamline.optimize(model, out, PLAN, on_progress=retrain)
    model.write_bytes(original)
    assert not is_reused(seamline.optimize(model, out, PLAN))


def test_a_cache_that_is_turned_off_is_neither_written_nor_read(model, out, cache_folder, monkeypatch):
    seamline.optimize(model, out, PLAN | {"cache": False})
    assert not cache_folder.exists()
    seamline.optimize(model, out, PLAN)
    assert not is_reused(seamline.optimize(model, out, PLAN | {"cache": False}))
    monkeypatch.setenv("SEAMLINE_MAX_CACHE_BYTES", "0")
    assert not is_reused(seamline.optimize(model, out, PLAN))


def test_a_job_runs_when_the_cache_s_home_folder_does_not_exist(model, out, monkeypatch):
    monkeypatch.setenv("SEAMLINE_CACHE_DIR", "~no-such-user/cache")
    assert [is_reused(seamline.optimize(model, out, PLAN)) for _ in range(2)] == [False, False]


def test_a_cache_that_cannot_be_written_costs_one_warning(model, out, monkeypatch, caplog):
    monkeypatch.setenv("SEAMLINE_CACHE_DIR", str(model / "below-a-file"))
    assert seamline.optimize(model, out, OPTIONS).summary.engines == 1
    assert caplog.text.count("cannot be written") == 1
