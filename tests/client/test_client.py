import hashlib

import pytest

from seamline.client import Client
from seamline.errors import (
    GateError,
    InputError,
    InvalidOptionsError,
    NotFoundError,
    SeamlineError,
    UnreachableError,
)
from tests.client.models import OPTIONS, save_gapped
from tests.client.relay import CutOnce, Relay
from tests.service import running_service


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("service")) as service:
        yield service


@pytest.fixture(scope="module")
def client(service):
    with Client(service.url) as client:
        yield client


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_gapped(tmp_path_factory.mktemp("model") / "net.onnx")


@pytest.fixture(scope="module")
def job(client, model):
    job = client.wait(client.submit(client.upload_model(model).id, OPTIONS, labels={"commit": "a=1 &"}).id)
    assert job.state == "succeeded"
    return job


def test_what_the_server_has_is_not_sent_again(service, model, job):
    transfers = []
    with Relay(service.url) as relay, Client(relay.url, on_transfer=transfers.append) as client:
        assert client.upload_model(model).id == job.model_id == hashlib.sha256(model.read_bytes()).hexdigest()
    assert b"PATCH" not in relay.seen["up"]
    assert [transfer.skipped for transfer in transfers] == [True]


def test_an_upload_that_another_client_completes_first_succeeds_too(service, client, tmp_path):
    model = save_gapped(tmp_path / "net.onnx", seed=1)

    def overtake(chunk):
        if chunk.startswith(b"PATCH"):
            client.upload_model(model)
        return chunk

    with Relay(service.url, up=overtake) as relay, Client(relay.url) as slower:
        assert slower.upload_model(model).id == hashlib.sha256(model.read_bytes()).hexdigest()


def test_a_submission_whose_answer_is_lost_makes_one_job(service, client, job):
    with Relay(service.url, down=(cut := CutOnce(at=b"202 Accepted"))) as relay, Client(relay.url) as flaky:
        submitted = flaky.submit(job.model_id, OPTIONS, labels={"try": "lost"})
    assert cut.done
    assert [found.id for found in client.jobs(labels={"try": "lost"})] == [submitted.id]


def test_a_broken_stream_of_events_gives_each_event_once(service, client, job):
    whole = list(client.events(job.id))
    assert [event.id for event in whole] == list(range(1, len(whole) + 1))

    with Relay(service.url, down=CutOnce(at=b'data: {"id":3,')) as relay, Client(relay.url) as flaky:
        assert list(flaky.events(job.id)) == whole
    assert b"Last-Event-ID: 2\r" in relay.seen["up"]
    assert list(client.events(job.id, after=len(whole))) == []


def test_a_broken_download_goes_on_from_where_it_stopped(service, job, tmp_path):
    with Relay(service.url, down=CutOnce(at=b"PK\3\4")) as relay, Client(relay.url) as flaky:
        (path,) = flaky.download(job.id, tmp_path, ["bundle.zip"])
    assert b"Range: bytes=4-" in relay.seen["up"]
    assert path.read_bytes() == service.http.get(f"/v1/jobs/{job.id}/artifacts/bundle.zip").content


def test_a_damaged_download_is_not_kept_and_spares_the_earlier_file(service, job, tmp_path):
    (tmp_path / "summary.md").write_text("earlier")
    damage = Relay(service.url, down=lambda chunk: chunk.replace(b"Engines", b"Enginez"))
    with damage as relay, Client(relay.url) as client, pytest.raises(SeamlineError, match="another SHA-256"):
        client.download(job.id, tmp_path, ["summary.md"])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"summary.md": "earlier"}


def test_an_artifact_cannot_be_written_outside_the_folder(service, job, tmp_path):
    rename = Relay(service.url, down=lambda chunk: chunk.replace(b"bundle.zip", b"../dle.zip"))
    with (
        rename as relay,
        Client(relay.url) as client,
        pytest.raises(SeamlineError, match="no plain file name"),
    ):
        client.download(job.id, tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_failed_gate_raises_with_the_report_after_the_artifacts_are_written(client, model, job, tmp_path):
    options = OPTIONS | {"exclude_nodes": ["second"], "gates": {"no_regression_against": job.id}}
    submitted = []
    for name in ("triton.zip", "notes.zip"):
        (tmp_path / name).touch()
    with pytest.raises(GateError) as caught:
        client.optimize(model, tmp_path, options, on_submit=submitted.append)
    assert "the accelerated work fell" in caught.value.report.gates[0].detail
    assert {path.name for path in tmp_path.glob("*.zip")} == {"bundle.zip", "notes.zip"}
    assert [move.node for move in client.diff(job.id, submitted[0].id).moved] == ["second"]


def test_the_model_is_never_replaced_by_an_artifact(client, model, job, tmp_path):
    (given := tmp_path / "partitioned.onnx").write_bytes(model.read_bytes())
    with pytest.raises(InputError, match="would replace"):
        client.optimize(given, tmp_path, OPTIONS)
    assert given.read_bytes() == model.read_bytes()


def test_jobs_are_found_by_label_and_linked_to(service, client, job):
    assert [found.id for found in client.jobs(labels={"commit": "a=1 &"}, state="succeeded")] == [job.id]
    assert "Seamline report" in service.http.get(client.link(job.id).path).text


def test_errors_arrive_as_themselves(service, client, job):
    with pytest.raises(NotFoundError):
        client.job("job_0?x=1")
    with pytest.raises(InvalidOptionsError, match="Did you mean 'batch'"):
        client.submit(job.model_id, {"dims": {"bach": 1}})
    with pytest.raises(InputError, match="no server address"):
        Client("localhost:8000")
    stranger = Relay(service.url, down=lambda _: b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>")
    with stranger as relay, Client(relay.url) as other, pytest.raises(UnreachableError, match="as Seamline"):
        other.job(job.id)
