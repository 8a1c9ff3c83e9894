"""The output folder, through the library and the client."""

import contextlib
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import seamline
from seamline.client import Client
from seamline.errors import (
    GateError,
    InputError,
    InvalidOptionsError,
    JobCancelledError,
    NotFullyCompiledError,
    UnreachableError,
)
from seamline.report.files import write_reports
from seamline.report.folder import output_folder
from seamline.report.reading import read_report
from seamline.schema.report import Failure
from tests.client.models import OPTIONS, save_gapped, save_with_external_data
from tests.report.reports import chain
from tests.service import running_service

pytestmark = pytest.mark.usefixtures("one_job_process")

RELEASED = Path(__file__).parents[1] / "released"
VERDICTS = {"junit.xml", "summary.md"}
REPORTS = VERDICTS | {"report.json", "report.html"}
THEIRS = {"notes.txt", "bundle-old.zip", "epcontext.zip"}


def fill(folder):
    """As a compile that passed leaves it, among the user's own files."""
    (folder / "epcontext.zip").mkdir(parents=True)
    write_reports(read_report(RELEASED), folder)
    for name in ("bundle.zip", "bundle-sm89.zip", "triton.zip", "bundle-old.zip", "notes.txt"):
        shutil.copy(RELEASED / "bundle.zip", folder / name)
    return folder


def left(folder):
    names = {path.name for path in folder.iterdir()}
    assert names >= THEIRS
    return names - THEIRS


def failure(folder):
    assert "❌" in (folder / "summary.md").read_text()
    return ElementTree.parse(folder / "junit.xml").find(".//failure").text


@pytest.fixture
def out(tmp_path):
    return fill(tmp_path / "out")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_gapped(tmp_path_factory.mktemp("model") / "net.onnx")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("service")) as service, Client(service.url) as client:
        yield client


@pytest.fixture(params=["here", "on a server"])
def optimize(request):
    return seamline.optimize if request.param == "here" else request.getfixturevalue("client").optimize


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"precison": "fp16"}, InvalidOptionsError),
        ({"dims": {"bach": 1}}, InvalidOptionsError),
        (OPTIONS | {"require_full": True}, NotFullyCompiledError),
    ],
    ids=["invalid", "refused", "failed"],
)
def test_a_job_without_a_report_leaves_only_its_failure(optimize, model, out, options, error):
    with pytest.raises(error) as caught:
        optimize(model, out, options, labels={"commit": "4f2a"})
    assert left(out) == VERDICTS
    summary = (out / "summary.md").read_text()
    assert "`commit=4f2a`" in summary
    if error is NotFullyCompiledError:
        assert ("Job `job_" in summary) == (optimize is not seamline.optimize)
    assert failure(out).startswith(f"{error.code}: {caught.value.detail[:30]}")


@pytest.mark.parametrize(
    ("kind", "artifacts"), [("plan", set()), ("compile", {"bundle.zip", "partitioned.onnx"})]
)
def test_a_job_with_fewer_artifacts_leaves_only_its_own(optimize, model, out, kind, artifacts):
    report = optimize(model, out, OPTIONS | {"kind": kind})
    assert left(out) == REPORTS | artifacts
    assert read_report(out) == report
    assert ElementTree.parse(out / "junit.xml").getroot().get("failures") == "0"


@pytest.mark.parametrize(
    ("name", "data", "given"),
    [
        ("reproducer-1.onnx", "reproducer-1.onnx.data", "reproducer-1.onnx"),
        ("renamed.onnx", "partitioned.onnx.data", "renamed.onnx"),
        ("partitioned.onnx", "partitioned.onnx.data", "."),
    ],
)
def test_a_model_and_samples_in_the_folder_are_kept(out, name, data, given):
    save_with_external_data(out / name, data)
    with pytest.raises(InvalidOptionsError):
        seamline.optimize(out / given, out, {"no": 1}, samples=out / "triton.zip")
    assert left(out) == VERDICTS | {name, data, "triton.zip"}


def test_the_folder_of_the_samples_can_take_the_output_again_and_again(optimize, model, tmp_path):
    np.savez(tmp_path / "one.npz", x=np.ones((2, 8), np.float32))
    for _ in range(2):
        optimize(model, tmp_path, OPTIONS | {"kind": "plan"}, samples=tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == REPORTS | {"one.npz"}


def test_a_job_fails_rather_than_replace_its_model(optimize, model, out):
    shutil.copy(model, given := out / "partitioned.onnx")
    with pytest.raises(InputError, match="would replace"):
        optimize(given, out, OPTIONS)
    assert given.read_bytes() == model.read_bytes()
    assert left(out) == VERDICTS | {given.name}


def test_a_baseline_in_the_folder_is_replaced_only_by_a_compile_that_succeeded(out):
    options = OPTIONS | {"gates": {"no_regression_against": str(out)}, "targets": ["sm86", "sm89"]}
    model, baseline = RELEASED / "net.onnx", read_report(out)
    with pytest.raises(InvalidOptionsError):
        seamline.optimize(model, out, options | {"no": 1})
    assert left(out) == VERDICTS | {"report.json"}
    with pytest.raises(GateError):
        seamline.optimize(model, out, options | {"dims": {"batch": 2}})
    assert read_report(out / "report.new.json").failure.code == "gate_failed"
    assert "the range of 'batch'" in failure(out)
    seamline.plan(model, out, options)
    assert read_report(out) == baseline

    report = seamline.optimize(model, out, options)
    assert read_report(out) == report
    assert "report.new.json" not in left(out)


def test_a_cancelled_job_and_a_lost_server_leave_only_their_failure(model, tmp_path):
    with (
        running_service(tmp_path / "service", workers=0) as service,
        Client(service.url, retry_seconds=0) as client,
    ):
        job = client.cancel(client.submit(client.upload_model(model).id, OPTIONS).id)
        with pytest.raises(JobCancelledError):
            client.result(job.id, cancelled := fill(tmp_path / "cancelled"))
        with pytest.raises(UnreachableError):
            client.optimize(
                model, lost := fill(tmp_path / "lost"), OPTIONS, on_submit=lambda _: service.kill()
            )
    assert left(cancelled) == left(lost) == VERDICTS
    assert failure(cancelled).startswith("cancelled")
    assert f"Job `{job.id}`" in (cancelled / "summary.md").read_text()
    assert failure(lost).startswith("server_unreachable")


def test_nothing_passes_while_a_job_runs_or_once_it_is_interrupted(out):
    with contextlib.suppress(KeyboardInterrupt), output_folder(out) as staging:
        write_reports(chain(), staging)
        assert left(out) == VERDICTS | {staging.parent.name}
        assert failure(out).startswith("unfinished")
        raise KeyboardInterrupt
    assert left(out) == VERDICTS
    assert failure(out).startswith("interrupted")


@pytest.mark.parametrize("name", ["", "report.json"])
def test_a_baselines_model_stays_with_its_report_so_that_a_failed_job_fails_again(tmp_path, name):
    def run(failure, *files):
        with output_folder(tmp_path, baseline=tmp_path / name) as staging:
            (staging / "report.json").write_text(chain(failure=failure).model_dump_json())
            for file in files:
                (staging / file).write_text("failed" if failure else "passed")
        return {path.name: path.read_text() for path in tmp_path.glob("partitioned.*")}

    good = run(None, "partitioned.onnx", "partitioned.onnx.data")
    assert run(Failure(code="gate_failed", detail=""), "partitioned.onnx") == good
    assert run(None, "partitioned.onnx") == {"partitioned.onnx": "passed"}
