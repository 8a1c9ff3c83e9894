"""The command line against a real server."""

import hashlib
import json
import re
import signal
import socket
from xml.etree import ElementTree

import onnx
import pytest

from tests.cli.commands import finish, seamline, start
from tests.client.models import FLAGS, save_gapped, save_with_external_data
from tests.client.relay import CutOnce, Relay
from tests.service import running_service


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("service")) as service:
        yield service


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_gapped(tmp_path_factory.mktemp("model") / "net.onnx")


@pytest.fixture(scope="module")
def compiled(service, tmp_path_factory):
    model = save_with_external_data(tmp_path_factory.mktemp("external") / "net.onnx")
    out = tmp_path_factory.mktemp("out")
    result = seamline("optimize", model, *FLAGS, "--server", service.url, "-o", out, "--label", "commit=4f2a")
    return result, out, job_id(result.stderr)


def job_id(log):
    return re.search(r"^Job (job_\w+)$", log, re.MULTILINE)[1]


def start_waiting(service, model, out):
    """The command, once it follows a job that no worker takes."""
    process = start("optimize", model, *FLAGS, "--server", service.url, "-o", out)
    log = ""
    while "Waiting for" not in log:
        log += (line := process.stderr.readline())
        assert line, log
    return process, job_id(log)


def test_status_0_with_every_artifact_and_a_plain_log(service, compiled):
    result, out, job = compiled
    listed = {each["name"]: each["sha256"] for each in service.http.get(f"/v1/jobs/{job}/artifacts").json()}
    assert {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in out.iterdir()} == listed
    assert {"bundle.zip", "partitioned.onnx", "report.html", "junit.xml", "summary.md"} <= listed.keys()
    assert re.search(r"^Engines +2 ", result.stdout, re.MULTILINE)
    assert "NonZero" in result.stdout
    assert re.search(r"^\[ *\d+%\] build: ", result.stderr, re.MULTILINE)
    assert "\x1b" not in result.stdout + result.stderr


def test_status_1_for_a_failed_gate_which_is_explained_and_keeps_the_artifacts(service, model, tmp_path):
    gates = ("--max-engines", "1", "--min-flop-share", "0.1")
    result = seamline("optimize", model, *FLAGS, *gates, "--server", service.url, "-o", tmp_path, status=1)
    assert re.search(r"max_engines +FAILED +The model takes 2 engines; the most allowed is 1", result.stdout)
    assert "error (gate_failed)" in result.stderr
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("failures") == "1"
    assert (tmp_path / "bundle.zip").exists()
    seamline("jobs", "follow", job_id(result.stderr), status=1, SEAMLINE_SERVER=service.url)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ((), "--dim batch=1:8:32"),
        ((*FLAGS, "--backend", "tensorrt-rx"), "Did you mean 'tensorrt-rtx'"),
        (("--label", "no spaces=1"), "labels"),
        (("--no-such-flag",), "No such option"),
    ],
)
def test_status_2_for_wrong_options(service, model, tmp_path, flags, complaint):
    assert (
        complaint
        in seamline("optimize", model, *flags, "--server", service.url, "-o", tmp_path, status=2).stderr
    )


def test_status_2_for_a_file_that_is_no_model_or_a_job_that_does_not_exist(service, tmp_path):
    (path := tmp_path / "net.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in seamline("plan", path, "--server", service.url, status=2).stderr
    assert "no job 'job_0'" in seamline("jobs", "show", "job_0", "--server", service.url, status=2).stderr


def test_a_runner_needs_only_the_packages_that_the_docs_list(service, model, compiled, tmp_path):
    absent = ("jinja2", "pydantic_settings", "psutil", "onnxruntime", "tensorrt_rtx", "fastapi", "sqlalchemy")
    for name in absent:
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    runner = {"PYTHONPATH": str(tmp_path), "SEAMLINE_SERVER": service.url}
    seamline("plan", model, *FLAGS, "-o", tmp_path / "out", **runner)
    assert (
        "ranges and targets are the same" in seamline("diff", compiled[1], tmp_path / "out", **runner).stdout
    )


def test_status_3_when_nothing_listens(model, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        server = f"http://127.0.0.1:{unused.getsockname()[1]}"
        result = seamline(
            "optimize", model, "--server", server, "--retry-seconds", 0.3, "-o", tmp_path, status=3
        )
    assert f"{server} could not be reached" in result.stderr


def test_an_upload_that_is_cut_in_the_middle_resumes(service, tmp_path):
    model = save_gapped(tmp_path / "large.onnx", ballast=48 * 2**20)
    size = model.stat().st_size
    with Relay(service.url, up=(cut := CutOnce(after=size - 2**20))) as relay:
        report = json.loads(seamline("plan", model, *FLAGS, "--server", relay.url, "--json").stdout)
    assert cut.done
    assert report["source_sha256"] == hashlib.sha256(model.read_bytes()).hexdigest()
    assert re.findall(rb"\?offset=(\d+)", relay.seen["up"]).count(b"0") == 1
    assert len(relay.seen["up"]) < 1.4 * size


def test_jobs_are_listed_shown_and_compared(service, model, compiled):
    _, out, first = compiled
    server = {"SEAMLINE_SERVER": service.url}
    assert seamline("jobs", "list", "-q", "--label", "commit=4f2a", **server).stdout == f"{first}\n"
    assert re.search(
        rf"{first} +succeeded .* net.onnx +2 .* commit=4f2a", seamline("jobs", "list", **server).stdout
    )
    assert "NonZero" in seamline("jobs", "show", first, **server).stdout
    assert "had already succeeded" in seamline("jobs", "cancel", first, **server).stdout

    second = job_id(seamline("plan", model, *FLAGS, "--exclude-op", "Tanh", **server).stderr)
    changes = seamline("diff", first, second, **server).stdout
    assert re.search(r"Tanh +tensorrt-rtx +onnxruntime +excluded +squash", changes)
    assert seamline("diff", out, second, **server).stdout == changes


def test_a_waiting_command_cancels_on_a_signal_and_outlives_a_restart(model, tmp_path):
    with running_service(tmp_path / "service", workers=0) as service:
        for stop in (signal.SIGINT, signal.SIGTERM):
            process, job = start_waiting(service, model, tmp_path / "out")
            process.send_signal(stop)
            result = finish(process)
            assert (result.returncode, result.stderr) == (
                130,
                f"Interrupted. Job {job} has ended: cancelled.\n",
            )
            assert service.http.get(f"/v1/jobs/{job}").json()["state"] == "cancelled"

        process, job = start_waiting(service, model, tmp_path / "out")
        service.variables["SEAMLINE_WORKERS"] = "1"
        service.restart()
        result = finish(process)
        assert result.returncode == 0, result.stderr
        assert "Retrying" in result.stderr
        assert (tmp_path / "out" / "bundle.zip").exists()
        assert len(service.http.get("/v1/jobs").json()["items"]) == 3

        key = service.make_key(role="read")
        assert "SEAMLINE_API_KEY" in seamline("jobs", "list", "--server", service.url, status=2).stderr
        assert job in seamline("jobs", "list", "--server", service.url, SEAMLINE_API_KEY=f"{key}\n").stdout


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize(
    ("graph", "flags"),
    [
        ("g (float[N] x) => (float[N] y) { y = Relu(x) }", "--dim N=1:8:32"),
        ("g (float[1] x, int64[1] n) => (float[N] y) { y = Expand(x, n) }", "--value n=1:"),
    ],
    ids=["refused at once", "failed as a job"],
)
def test_a_missing_range_is_shown_as_flags(service, tmp_path, graph, flags, remote):
    model = tmp_path / "open.onnx"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {graph}'), model)
    where = ("--server", service.url) if remote else ()
    result = seamline("optimize", model, "--min-partition-size", 1, "-o", tmp_path / "out", *where, status=2)
    assert f"with your own sizes: {flags}" in result.stderr
