"""What release 0.1.0 stored opens whole, and its open jobs finish. data_maker.py says what is in it.

On SQLite and a folder or, under .ci/with-servers, on PostgreSQL and S3.
"""

import collections
import contextlib
import sqlite3
import tarfile
from pathlib import Path

import httpx
import numpy as np
import psycopg
import pytest
from standardwebhooks import Webhook

from seamline import runtime
from seamline.client import Client
from seamline.schema.job import ENDED
from seamline.store.objects import Objects
from tests.api.project import MODEL, OPTIONS, sha256
from tests.jobs.receiver import SECRET, receiver
from tests.service import TIMEOUT, running_service, wait_until
from tests.store.backing import ON_SERVERS, fresh_backing, settings_from

CENTURY_DAYS = 36_500
# Nothing in it may expire, however old it becomes.
NO_EXPIRY = {
    "retention_days": CENTURY_DAYS,
    "audit_retention_days": CENTURY_DAYS,
    "no_worker_seconds": CENTURY_DAYS * 86_400,
}


def restore(folder, backing, webhook_url):
    """The one change is the webhooks' address, whose port was another then."""
    with tarfile.open(
        Path(__file__).with_name(f"{'postgresql' if ON_SERVERS else 'sqlite'}.tar.xz")
    ) as archive:
        # Python 3.11 has filters only from 3.11.4 on.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    data = folder / "data"
    if not ON_SERVERS:
        with contextlib.closing(sqlite3.connect(data / "seamline.db")) as database, database:
            database.execute("UPDATE webhook_deliveries SET url = ?", [webhook_url])
        return
    with psycopg.connect(backing["SEAMLINE_DATABASE_URL"]) as database:
        database.execute((data / "dump.sql").read_text())
        database.execute("UPDATE public.webhook_deliveries SET url = %s", [webhook_url])
    bucket = Objects(settings_from(backing))
    for path in data.glob("blobs/projects/*/*"):
        bucket.put(str(path.relative_to(data / "blobs")), path)


@pytest.fixture(scope="module")
def webhooks():
    with receiver(204) as listening:
        yield listening


@pytest.fixture(scope="module")
def service(tmp_path_factory, webhooks):
    folder, (url, _) = tmp_path_factory.mktemp("released"), webhooks
    with fresh_backing(folder / "data") as backing:
        restore(folder, backing, url)
        hosts = httpx.URL(url).netloc.decode()
        with running_service(folder, backing=backing, webhook_hosts=hosts, **NO_EXPIRY) as service:
            yield service


@pytest.fixture(scope="module")
def client(service):
    with Client(service.url) as client:
        yield client


def left(client, label):
    """Oldest first."""
    return sorted(client.jobs(labels={"left": label}), key=lambda job: job.created_at)


def succeeded_once(client, job, starts=1):
    job = client.wait(job.id, TIMEOUT)
    assert job.state == "succeeded", job.error
    events = list(client.events(job.id))
    assert [event.id for event in events] == list(range(1, len(events) + 1))
    assert [event for event in events if event.state in ENDED] == events[-1:]
    assert sum((event.type, event.state) == ("state", "running") for event in events) == starts
    return job


def test_its_models_dataset_and_audit_record_are_listed(service):
    http = service.http
    models = {model["name"]: model for model in http.get("/v1/models").json()["items"]}
    assert {name: model["nodes"] for name, model in models.items()} == {"net.onnx": 3, "four.onnx": 7}
    assert models["net.onnx"]["id"] == sha256(MODEL)
    (dataset,) = http.get("/v1/datasets").json()["items"]
    assert [sample["name"] for sample in dataset["samples"]] == ["rows1.npz", "rows3.npz"]
    actions = {entry["action"] for entry in http.get("/v1/audit").json()["items"]}
    assert actions >= {"model.upload", "dataset.upload", "job.submit", "job.cancel"}
    uploaded = sum(each["size"] for each in (*models.values(), dataset))
    assert http.get("/v1/usage").json()["stored_bytes"] > uploaded


def test_all_its_jobs_are_listed(client):
    labels = collections.Counter(job.labels["left"] for job in client.jobs() if job.labels)
    assert labels == {"succeeded": 1, "running": 1, "queued": 5, "waiting": 1, "cancelled": 1}


def test_its_finished_job_has_its_log_report_and_artifacts_and_the_bundle_runs(client, tmp_path):
    (job,) = left(client, "succeeded")
    verification = client.result(succeeded_once(client, job).id, tmp_path).verification
    assert (verification.outcome, verification.level) == ("passed", None)
    for artifact in client.artifacts(job.id):
        assert sha256((tmp_path / artifact.name).read_bytes()) == artifact.sha256
    x = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)
    with runtime.load(tmp_path / "bundle.zip") as session:
        np.testing.assert_allclose(session.run({"x": x})["y"], -np.sin(np.maximum(x, 0)), atol=1e-6)


def test_its_queued_jobs_run_once_each_by_priority_and_then_by_age(client):
    jobs = [succeeded_once(client, job) for job in left(client, "queued")]
    assert [job.priority for job in jobs] == [0, -5, 50, 0, 10]
    assert [jobs.index(job) for job in sorted(jobs, key=lambda job: job.started_at)] == [2, 4, 0, 3, 1]


def test_its_waiting_job_runs_though_its_options_are_past_todays_limit(client):
    job = succeeded_once(client, *left(client, "waiting"))
    assert (job.waiting_for, len(job.options["exclude_ops"])) == (None, 50_001)


def test_its_running_job_is_taken_over_and_has_all_its_engines(client, tmp_path):
    job = succeeded_once(client, *left(client, "running"), starts=2)
    report = client.result(job.id, tmp_path)
    assert (report.summary.engines, report.verification.outcome) == (4, "passed")
    x = np.linspace(-2, 2, 8, dtype=np.float32).reshape(2, 4)
    expected = np.exp(np.sin(np.abs(np.sin(-np.sin(np.maximum(x, 0))))))
    with runtime.load(tmp_path / "bundle.zip", device="cpu") as session:
        np.testing.assert_allclose(session.run({"x": x})["y"], expected, atol=1e-6)


def test_a_submission_that_is_sent_again_gives_the_job_that_it_gave_then(client):
    job = left(client, "queued")[-1]
    options = OPTIONS | {"min_partition_size": 1}
    given = {"dataset_id": job.dataset_id, "labels": job.labels, "priority": job.priority}
    assert client.submit(job.model_id, options, **given, idempotency_key="priority 10").id == job.id


def test_a_new_job_uses_its_dataset_and_its_job_as_the_baseline(service, client):
    (old,) = left(client, "succeeded")
    options = OPTIONS | {"min_partition_size": 1, "gates": {"no_regression_against": old.id}}
    job = succeeded_once(client, client.submit(old.model_id, options, dataset_id=old.dataset_id))
    report = client.result(job.id, None)
    assert "rows3.npz" in report.verification.model_dump_json()
    assert any("'labels.csv', 'statistics/mean.npy'" in note for note in report.notes)
    assert service.http.get(f"/v1/jobs/{job.id}/diff", params={"against": old.id}).status_code == 200


@pytest.mark.parametrize(
    ("label", "state", "attempts"),
    [("succeeded", "succeeded", 2), ("cancelled", "cancelled", 1), ("queued", "succeeded", 1)],
)
def test_each_open_webhook_is_delivered_once(service, client, webhooks, label, state, attempts):
    job, (_, requests) = left(client, label)[0], webhooks

    def settled():
        delivery = service.http.get(f"/v1/jobs/{job.id}/webhook").json()
        return delivery["state"] in ("delivered", "failed") and (delivery["state"], delivery["attempts"])

    assert wait_until(settled, "the delivery") == ("delivered", attempts)
    messages = [Webhook(SECRET).verify(body, headers) for _, headers, body in requests]
    assert [message["type"] for message in messages if message["data"]["id"] == job.id] == [f"job.{state}"]


def test_its_cancelled_job_stays_cancelled(client):
    (job,) = left(client, "cancelled")
    assert (job.state, job.started_at) == ("cancelled", None)
    assert [event.state for event in client.events(job.id)] == ["queued", "cancelled"]


def test_its_job_can_be_released_and_promoted(client, tmp_path):
    (old,) = left(client, "succeeded")
    client.releases.promote(client.releases.create("net", old.id).reference, "production")
    release = client.releases.download("net@production", tmp_path)
    assert (release.version, release.artifacts) == (1, tuple(client.artifacts(old.id)))
    assert client.releases.provenance("net@1").model.sha256 == sha256(MODEL)
    assert (tmp_path / "bundle.zip").stat().st_size == release.figures.bundle_bytes
