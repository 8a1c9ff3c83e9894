"""Python refuses to turn over 4,300 digits into a number or back, and a database holds 64 bits."""

import socket

import onnx
import pytest

from tests.api.project import MODEL, OPTIONS, npz, problem
from tests.graph.forms import X, move_out, zipped
from tests.graph.layouts import tensor
from tests.service import running_service

DIGITS = "9" * 5000
STEPS = [("Relu", "x", "a"), ("Sin", "a", "b"), ("Neg", "b", "y")]
NUMBERS = pytest.mark.parametrize("number", ["9" * 19, "9" * 400, DIGITS], ids=len)


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("service")) as service:
        yield service.http


def upload(http, kind, content):
    return http.post(f"/v1/{kind}", content=content).raise_for_status().json()["id"]


def ended(http, answer):
    assert answer.status_code == 202, answer.text
    return http.get(f"/v1/jobs/{answer.json()['id']}?wait=170").json()


@pytest.fixture(scope="module")
def job(http):
    return ended(http, http.post("/v1/jobs", json={"model_id": upload(http, "models", MODEL), **OPTIONS}))


def with_dimensions(names):
    """An input and an output for each."""
    helper, sides = onnx.helper, list(enumerate(names))
    nodes = [helper.make_node(op, [f"{a}{n}"], [f"{b}{n}"]) for n, _ in sides for op, a, b in STEPS]
    inputs, outputs = (
        [helper.make_tensor_value_info(f"{end}{n}", onnx.TensorProto.FLOAT, [name, 4]) for n, name in sides]
        for end in "xy"
    )
    model = onnx.load_from_string(MODEL)
    model.graph.CopyFrom(helper.make_graph(nodes, "main", inputs, outputs))
    return model.SerializeToString()


def test_a_dimension_named_with_digits_is_a_name_like_any_other(http):
    names = [DIGITS, f"n + {DIGITS}", "*".join(["9" * 9] * 600), "\u00b2"]
    request = {"model_id": upload(http, "models", with_dimensions(names)), **OPTIONS}
    for missing in names:
        others = {name: [1, 2, 4] for name in names if name != missing}
        problem(http.post("/v1/jobs", json=request | {"dims": others}), 422, "missing_range")
    found = ended(http, http.post("/v1/jobs", json=request | {"dims": {name: [1, 2, 4] for name in names}}))
    assert found["state"] == "succeeded", found["error"]


@NUMBERS
@pytest.mark.parametrize(
    "target",
    [
        "/v1/jobs?limit=N",
        "/v1/jobs?cursor=N",
        "/v1/models?cursor=N_a",
        "/v1/audit?cursor=N",
        "/v1/jobs/N",
        "/v1/jobs/JOB?wait=N",
        "/v1/jobs/JOB/log?cursor=N",
        "/v1/jobs/JOB/diff?against=N",
        "/v1/links/N",
        "POST /v1/jobs/JOB/artifacts/report.json/link?seconds=N",
        "PATCH /v1/uploads/UPLOAD?offset=N",
    ],
)
def test_a_long_number_in_a_url_is_no_fault_of_the_server(target, number, http, job):
    begun = http.post("/v1/uploads", json={"size": 1, "sha256": "0" * 64}).json()["id"]
    method, _, url = target.rpartition(" ")
    url = url.replace("N", number).replace("JOB", job["id"]).replace("UPLOAD", begun)
    assert http.request(method or "GET", url).status_code < 500


@NUMBERS
@pytest.mark.parametrize(
    ("route", "header", "value"),
    [
        ("events", "Last-Event-ID", "N"),
        ("artifacts/report.json", "Range", "bytes=N-"),
        ("artifacts/report.json", "Range", "bytes=-N"),
        ("log", "Host", "localhost:N"),
    ],
)
def test_a_long_number_in_a_header_is_no_fault_of_the_server(route, header, value, number, http, job):
    answer = http.get(f"/v1/jobs/{job['id']}/{route}", headers={header: value.replace("N", number)})
    assert answer.status_code < 500


def test_a_length_with_leading_zeros_is_read(http):
    with socket.create_connection((http.base_url.host, http.base_url.port)) as connection:
        length = f"{'0' * 5000}{len(MODEL)}"
        head = f"POST /v1/models HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
        connection.sendall(head.encode() + MODEL)
        assert connection.recv(12) == b"HTTP/1.1 201"


@NUMBERS
@pytest.mark.parametrize(
    "field",
    [
        '"seed": N',
        '"headroom": N',
        '"min_partition_size": N',
        '"min_partition_size": "N"',
        '"targets": ["smN"]',
        '"labels": {"a": N}',
        '"values": {"a": N}',
        '"tolerance": {"atol": N}',
        '"repair_budget": {"seconds": N}',
        '"gates": {"max_engines": N}',
        '"override_inputs": {"x": {"shape": ["N", 4]}}, "dims": {"N": 2}',
        '"webhook": "http://127.0.0.1:N/"',
    ],
)
def test_a_long_number_in_an_option_is_refused_or_used(field, number, http, job):
    known = f'"model_id": "{job["model_id"]}", "backend": "op-list", "backend_options": {{"ops": ["Relu"]}}'
    body = f'{{{known}, "kind": "plan", "dims": {{"batch": 2}}, {field.replace("N", number)}}}'
    answer = http.post("/v1/jobs", content=body)
    if answer.status_code != 422:
        found = ended(http, answer)
        assert found["state"] == "succeeded", found["error"]


def test_a_shape_whose_product_is_long_is_refused(http):
    model = onnx.load_from_string(MODEL)
    model.graph.input.append(onnx.helper.make_tensor_value_info("n", onnx.TensorProto.INT64, [2**62] * 300))
    request = {"model_id": upload(http, "models", model.SerializeToString()), **OPTIONS, "values": {"n": 1}}
    assert "values.n" in problem(http.post("/v1/jobs", json=request), 422, "invalid_options")

    model = onnx.load_from_string(MODEL)
    model.graph.initializer.add(name="w", data_type=onnx.TensorProto.FLOAT, dims=[2**62] * 300)
    assert "'w'" in problem(http.post("/v1/models", content=model.SerializeToString()), 422, "invalid_model")


@pytest.mark.parametrize("offset", ["9" * 4300, DIGITS], ids=len)
def test_a_long_offset_of_a_weight_is_refused(offset, http):
    model = onnx.load_from_string(MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(X, "w"))
    data = move_out(model.graph.initializer[0], "w.bin")
    model.graph.initializer[0].external_data[1].value = offset
    archive = zipped({"model.onnx": model.SerializeToString(), "w.bin": data})
    assert "'w'" in problem(http.post("/v1/models", content=archive), 422, "invalid_model")


def test_long_numbers_in_the_names_of_samples(http):
    upload(http, "datasets", zipped({f"{DIGITS}.npz": npz(x=X)}))
    refusal = http.post("/v1/datasets", content=zipped({f"input_{DIGITS}.pb": tensor(X)}))
    assert "input_999" in problem(refusal, 422, "invalid_dataset")
