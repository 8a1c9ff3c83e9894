import random
import socket

import httpx
import numpy as np
import onnx
import pytest

from tests.api.project import MODEL, npz, problem, sha256
from tests.service import wait_until


def padded_model(size):
    model = onnx.load_from_string(MODEL)
    weights = np.frombuffer(random.Random(size).randbytes(size), np.uint8)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "padding"))
    return model.SerializeToString()


def begin(project, data, **changes):
    return project.http.post("/v1/uploads", json={"size": len(data), "sha256": sha256(data), **changes})


def send(project, upload_id, data, offset):
    return project.http.patch(f"/v1/uploads/{upload_id}", params={"offset": offset}, content=data)


def test_a_form_and_a_raw_body_give_one_model_named_by_its_content(project):
    data = padded_model(3_000_000)
    first = project.http.post("/v1/models", files={"file": ("C:\\models\\größe <b>.onnx", data)})
    assert first.status_code == 201, first.text
    model = first.json()
    assert (model["id"], model["size"], model["name"]) == (sha256(data), len(data), "größe <b>.onnx")
    assert model["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["batch", 4]}]
    assert model["opsets"] == {"ai.onnx": 20}
    assert "node_names" not in model

    # This is the type that `curl --data-binary` claims.
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert project.http.post("/v1/models", content=data, headers=headers).json() == model
    assert project.http.get("/v1/models").json()["items"] == [model]
    assert project.store.blobs.read(project.name, model["id"]) == data
    assert project.http.get("/v1/usage").json()["stored_bytes"] == len(data)


def test_a_dataset_is_described_listed_and_deleted(project):
    dataset = project.http.post("/v1/datasets?name=a.npz", content=npz(x=np.ones((2, 4), np.float32))).json()
    assert dataset["samples"][0]["arrays"] == [{"name": "x", "dtype": "float32", "shape": [2, 4]}]
    assert project.http.get("/v1/datasets").json()["items"] == [dataset]
    assert project.http.delete(f"/v1/datasets/{dataset['id']}").status_code == 204
    problem(project.http.get(f"/v1/datasets/{dataset['id']}"), 404, "not_found")


@pytest.mark.parametrize("kind", ["model", "dataset"])
def test_a_file_of_another_kind_is_refused_and_leaves_nothing_behind(api, project, kind):
    problem(project.http.post(f"/v1/{kind}s", content=b"Dear Sir or Madam"), 422, f"invalid_{kind}")
    assert project.http.get("/v1/usage").json()["stored_bytes"] == 0
    assert not list(project.store.settings.scratch_dir.glob("upload-*"))


FORM = {"Content-Type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n'


@pytest.mark.parametrize(
    ("request_parts", "cause"),
    [
        ({"content": b""}, "empty"),
        ({"files": {"model": b"x"}}, "unknown field 'model'"),
        ({"files": [("file", b"x"), ("file", b"y")]}, "several files"),
        ({"content": b"x", "headers": {"Content-Type": "multipart/form-data"}}, "no boundary"),
        ({"content": b"--b--\r\n", "headers": FORM}, "no field 'file'"),
        ({"content": PART + MODEL, "headers": FORM}, "ends before"),
        ({"content": b"--b\r\n\x00\r\n", "headers": FORM}, "malformed"),
    ],
)
def test_a_body_without_exactly_one_whole_file_is_refused(project, request_parts, cause):
    assert cause in problem(project.http.post("/v1/models", **request_parts), 422, "invalid_input")


@pytest.mark.parametrize("declared", [True, False])
def test_a_file_over_the_limit_is_refused_whether_or_not_its_size_is_declared(project, declared):
    data = bytes(5_000_001)
    response = project.http.post("/v1/models", content=data if declared else iter([data]))
    assert "SEAMLINE_MAX_UPLOAD_BYTES" in problem(response, 413, "limit_exceeded")


def test_a_full_project_refuses_new_files_and_still_knows_its_own(project):
    own = bytes(4_500_000)
    project.add_model(own)
    other = b"x" * 4_000_000
    problem(project.http.post("/v1/models", content=other), 413, "quota_exceeded")
    problem(begin(project, other), 413, "quota_exceeded")
    assert project.http.post("/v1/models", content=own).json()["id"] == sha256(own)


def test_unfinished_uploads_count_against_the_quota_until_they_are_abandoned(project):
    files = [bytes([n]) * 4_500_000 for n in range(2)]
    first, second = (begin(project, data).json()["id"] for data in files)
    send(project, first, files[0], 0).raise_for_status()
    problem(send(project, second, files[1], 0), 413, "quota_exceeded")
    assert project.http.delete(f"/v1/uploads/{first}").status_code == 204
    assert send(project, second, files[1], 0).json()["received"] == 4_500_000


def test_an_upload_resumes_where_its_connection_was_cut(api, project):
    data = padded_model(3_000_000)
    upload = begin(project, data, name="big.onnx").json()
    assert upload["received"] == 0
    with socket.create_connection(("127.0.0.1", httpx.URL(api.url).port)) as connection:
        head = (
            f"PATCH /v1/uploads/{upload['id']}?offset=0 HTTP/1.1\r\nHost: localhost\r\n"
            f"Authorization: {project.http.headers['authorization']}\r\nContent-Length: {len(data)}\r\n\r\n"
        )
        connection.sendall(head.encode() + data[:2_500_000])
        scratch = project.store.settings.scratch_dir
        wait_until(lambda: any(path.stat().st_size for path in scratch.glob("upload-*/upload")), "some bytes")
    received = wait_until(lambda: begin(project, data, name="big.onnx").json()["received"], "the kept part")
    assert 2**20 <= received <= 2_500_000

    complete = f"/v1/uploads/{upload['id']}/complete"
    assert "Send the rest" in problem(project.http.post(complete), 409, "conflict")
    assert str(received) in problem(send(project, upload["id"], b"x", received + 1), 409, "conflict")
    problem(send(project, upload["id"], data, 1), 422, "invalid_input")
    assert send(project, upload["id"], data[:10], 0).json()["received"] == received
    assert send(project, upload["id"], data[received - 99 :], received - 99).json()["received"] == len(data)

    model = project.http.post(complete).json()
    assert (model["id"], model["name"]) == (sha256(data), "big.onnx")
    assert project.http.post(complete).json() == model
    assert project.store.uploads.find(project.name, upload["id"]) is None


def test_bytes_that_do_not_match_the_declared_hash_are_discarded(project):
    upload_id = begin(project, b"right").json()["id"]
    send(project, upload_id, b"wrong", 0)
    assert sha256(b"wrong") in problem(
        project.http.post(f"/v1/uploads/{upload_id}/complete"), 422, "invalid_input"
    )
    assert begin(project, b"right").json()["received"] == 0


def test_only_what_the_project_itself_has_is_skipped(project, new_project):
    model_id = project.add_model()
    upload = begin(project, MODEL).json()
    assert upload["received"] == len(MODEL)
    assert project.http.post(f"/v1/uploads/{upload['id']}/complete").json()["id"] == model_id

    other = new_project()
    assert begin(other, MODEL).json()["received"] == 0
    problem(other.http.post(f"/v1/uploads/{upload['id']}/complete"), 409, "conflict")
