"""A data folder of release 0.1.0 opens whole. data_maker.py says what is in it."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

from seamline import runtime
from seamline.client import Client
from tests.api.project import MODEL, OPTIONS, sha256
from tests.service import running_service

CENTURY_DAYS = 36_500


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(Path(__file__).with_name("data.tar.xz")) as archive:
        # Python 3.11 has filters only from 3.11.4 on.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    # Nothing in it may expire, however old it becomes.
    timeouts = {
        "retention_days": CENTURY_DAYS,
        "audit_retention_days": CENTURY_DAYS,
        "no_worker_seconds": CENTURY_DAYS * 86_400,
    }
    with (
        running_service(folder, backing={"SEAMLINE_DATA_DIR": str(folder / "data")}, **timeouts) as service,
        Client(service.url) as client,
    ):
        yield client, service.http


def left(client, state):
    (job,) = client.jobs(labels={"left": state})
    return job


def test_its_model_dataset_and_audit_record_are_listed(opened):
    _, http = opened
    (model,) = http.get("/v1/models").json()["items"]
    assert (model["id"], model["name"], model["nodes"]) == (sha256(MODEL), "net.onnx", 3)
    (dataset,) = http.get("/v1/datasets").json()["items"]
    assert [sample["name"] for sample in dataset["samples"]] == ["rows1.npz", "rows3.npz"]
    actions = {entry["action"] for entry in http.get("/v1/audit").json()["items"]}
    assert actions >= {"model.upload", "dataset.upload", "job.submit"}
    assert http.get("/v1/usage").json()["stored_bytes"] > model["size"] + dataset["size"]


def test_its_job_has_its_log_report_and_artifacts_and_the_bundle_runs(opened, tmp_path):
    client, _ = opened
    job = left(client, "succeeded")
    assert [event.state for event in client.events(job.id)][-1] == job.state == "succeeded"
    verification = client.result(job.id, tmp_path).verification
    assert (verification.outcome, verification.level) == ("passed", None)
    for artifact in client.artifacts(job.id):
        assert sha256((tmp_path / artifact.name).read_bytes()) == artifact.sha256
    x = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)
    with runtime.load(tmp_path / "bundle.zip") as session:
        np.testing.assert_allclose(session.run({"x": x})["y"], -np.sin(np.maximum(x, 0)), atol=1e-6)


def test_its_queued_job_runs_though_its_options_are_past_todays_limit(opened):
    client, _ = opened
    job = client.wait(left(client, "queued").id)
    assert job.state == "succeeded", job.error
    assert len(job.options["exclude_ops"]) == 50_001


def test_a_new_job_uses_its_dataset_and_its_job_as_the_baseline(opened):
    client, http = opened
    old = left(client, "succeeded")
    options = OPTIONS | {"min_partition_size": 1, "gates": {"no_regression_against": old.id}}
    job = client.wait(client.submit(old.model_id, options, dataset_id=old.dataset_id).id)
    assert job.state == "succeeded", job.error
    report = client.result(job.id, None)
    assert "rows3.npz" in report.verification.model_dump_json()
    assert any("'labels.csv', 'statistics/mean.npy'" in note for note in report.notes)
    assert http.get(f"/v1/jobs/{job.id}/diff", params={"against": old.id}).status_code == 200
