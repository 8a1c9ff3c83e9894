import shutil
import socket
from pathlib import Path

import httpx
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from seamline.api.settings import ApiSettings
from tests.api.project import MODEL, OPTIONS, Project, npz, problem, sha256
from tests.service import running_service, wait_until


def samples(text):
    families = text_string_to_metric_families(text)
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_a_requests_log_line_has_its_id_its_job_and_its_caller(api, project):
    job_id = project.post_job({"X-Request-ID": project.name}).json()["id"]

    def logged():
        return [line for line in api.log() if line.get("request_id") == project.name and "status" in line]

    [line] = wait_until(logged, "the log line")
    assert (line["route"], line["status"], line["job_id"]) == ("/v1/jobs", 202, job_id)
    assert line["actor"] == project.http.get("/v1/me").json()["actor"]
    assert project.http.headers["authorization"].split()[1] not in api.log_path.read_text()


def test_the_audit_record_says_who_did_what(project):
    submitter = project.client("submit")
    model_id = project.add_model()
    submitter.post("/v1/models", content=MODEL)
    job_id = submitter.post("/v1/jobs", json={"model_id": model_id, **OPTIONS}).json()["id"]
    submitter.post(f"/v1/jobs/{job_id}/cancel")
    project.http.delete(f"/v1/jobs/{job_id}")

    one, other = (client.get("/v1/me").json()["actor"] for client in (submitter, project.http))
    page = project.http.get("/v1/audit?limit=3").json()
    entries = page["items"] + project.http.get(f"/v1/audit?cursor={page['next_cursor']}").json()["items"]
    assert [(entry["actor"], entry["action"], entry["target"]) for entry in entries] == [
        (other, "job.delete", job_id),
        (one, "job.cancel", job_id),
        (one, "job.submit", job_id),
        (one, "model.upload", model_id),
    ]


def test_unknown_routes_and_methods_are_problems_too(api):
    problem(api.http.get("/v2/jobs"), 404, "not_found")
    problem(api.http.put("/v1/jobs"), 405, "method_not_allowed")


def test_a_second_api_process_goes_on_with_the_firsts_uploads_links_and_events(api, project, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with running_service(tmp_path, backing=api.backing, workers=0, metrics_port=port) as second:
        other = Project(second, project.store, project.name, tmp_path)
        data = npz(x=np.ones((2, 4), np.float32))
        file = {"kind": "dataset", "size": len(data), "sha256": sha256(data)}
        path = f"/v1/uploads/{project.http.post('/v1/uploads', json=file).json()['id']}"
        project.http.patch(f"{path}?offset=0", content=data[:100])
        other.http.patch(f"{path}?offset=100", content=data[100:])
        assert other.http.post(f"{path}/complete").json()["id"] == sha256(data)

        link = project.http.post(f"/v1/jobs/{project.finished_job()}/artifacts/report.json/link").json()
        assert second.http.get(link["path"]).json()["kind"] == "compile"

        job_id = project.submit(backend="tensorrt", backend_options={}, targets=["sm90"])
        metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        assert samples(metrics)["seamline_jobs_queued", "tensorrt@sm90"] == 1
        assert project.name not in metrics

        # An open stream must not hold up a shutdown: it ends cleanly, for the client to resume elsewhere.
        with other.http.stream("GET", f"/v1/jobs/{job_id}/events") as response:
            assert second.stop() == 0
            assert b'"state":"queued"' in response.read()
        other.close()


def test_without_its_blob_store_it_is_alive_but_not_ready(tmp_path):
    blobs = tmp_path / "volume" / "blobs"
    with running_service(tmp_path, workers=0, blob_url=str(blobs)) as service:
        shutil.rmtree(blobs.parent)
        blobs.parent.touch()
        assert service.http.get("/healthz").status_code == 200
        problem(service.http.get("/readyz"), 503, "unavailable")
        blobs.parent.unlink()
        blobs.mkdir(parents=True)
        assert service.http.get("/readyz").status_code == 200


def test_a_copy_of_the_data_folder_restores_keys_jobs_and_artifacts(tmp_path):
    with running_service(tmp_path, backing={"SEAMLINE_DATA_DIR": str(tmp_path / "a")}, workers=0) as service:
        with service.open_store() as store:
            project = Project(service, store, "vision", tmp_path)
            ended, queued = project.finished_job({"bundle.zip": b"bytes"}), project.submit()
        service.stop()
        shutil.copytree(tmp_path / "a", tmp_path / "b")
        shutil.rmtree(tmp_path / "a")
        service.variables["SEAMLINE_DATA_DIR"] = str(tmp_path / "b")
        service.start()
        assert project.http.get(f"/v1/jobs/{ended}/artifacts/bundle.zip").content == b"bytes"
        assert project.http.get(f"/v1/jobs/{queued}").json()["state"] == "queued"
        project.close()


def test_every_setting_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    assert [name for name in ApiSettings.model_fields if f"`SEAMLINE_{name.upper()}`" not in page] == []


def test_the_main_job_over_http_and_what_it_leaves_in_the_metrics(tmp_path):
    with running_service(tmp_path) as service:
        http = service.http
        serving = {backend["name"]: len(backend["workers"]) for backend in http.get("/v1/backends").json()}
        assert serving["op-list"] == len(http.get("/v1/workers").json()) == 1

        request = {"model_id": http.post("/v1/models", files={"file": MODEL}).json()["id"], **OPTIONS}
        path = http.post("/v1/jobs", json=request | {"min_partition_size": 1}).headers["location"]
        job = http.get(f"{path}?wait=170").json()
        assert job["state"] == "succeeded", job
        report = http.get(f"{path}/report").json()
        assert [fallback["node"] for fallback in report["fallbacks"]] == ["middle"]
        assert report["verification"]["outcome"] == "passed"
        artifacts = http.get(f"{path}/artifacts").json()
        assert {"bundle.zip", "partitioned.onnx", "report.html"} <= {each["name"] for each in artifacts}
        for each in artifacts:
            assert sha256(http.get(f"{path}/artifacts/{each['name']}").content) == each["sha256"]

        found = samples(http.get("/metrics").text)
        assert found["seamline_jobs_ended_total", "succeeded"] == 1
        assert found["seamline_wait_seconds_count", "op-list"] == 1
        assert found["seamline_stage_seconds_sum", "partition"] >= 0
        assert found["seamline_http_requests_total", "POST", "/v1/jobs", "202"] == 1

        assert service.stop() == 0
        with service.open_store() as store:
            assert store.workers.live() == ()
