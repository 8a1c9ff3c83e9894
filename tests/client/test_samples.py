import gzip
import itertools

import onnx
import pytest

import seamline
from seamline.client import Client
from seamline.errors import InvalidDatasetError
from tests.api.project import problem
from tests.graph.forms import tarred, zipped
from tests.graph.layouts import LAYOUTS, MODEL, write_folder
from tests.pipeline.harness import write_samples
from tests.pipeline.precision.test_quantise import perceptron, rows
from tests.service import running_service

pytestmark = pytest.mark.usefixtures("one_job_process")

# No range is given for `rows`, so a job works only if its samples reach the model's inputs.
OPTIONS = {"backend": "op-list", "backend_options": {"ops": ["Relu"]}, "min_partition_size": 1}
FILES = LAYOUTS["unnamed_tensors"]


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("service")) as service:
        yield service


def test_a_folder_of_test_data_verifies_a_model_here_and_on_a_server(service, tmp_path):
    folder = write_folder(tmp_path / "set", FILES)
    here = seamline.optimize(folder, tmp_path / "here", OPTIONS, samples=folder)
    with Client(service.url) as client:
        there = client.optimize(folder, tmp_path / "there", OPTIONS, samples=folder)
    for report in (here, there):
        assert report.verification.outcome == "passed"
        assert "test_data_set_1" in report.verification.model_dump_json()


def test_an_archive_of_test_data_is_both_the_model_and_the_dataset(service):
    archive = gzip.compress(tarred({f"net/{name}": data for name, data in FILES.items()}))
    model = service.http.post("/v1/models", content=archive).raise_for_status().json()
    dataset = service.http.post("/v1/datasets", content=archive).raise_for_status().json()
    assert [sample["name"] for sample in dataset["samples"]] == ["net/test_data_set_0", "net/test_data_set_1"]
    assert "net/model.onnx" in dataset["unused_files"]
    with Client(service.url) as client:
        job = client.wait(client.submit(model["id"], OPTIONS, dataset_id=dataset["id"]).id)
    assert job.state == "succeeded"


def test_a_stray_file_is_refused_by_the_server_and_before_a_folder_is_sent(service, tmp_path):
    files = LAYOUTS["npz"] | {"model.onnx": MODEL, "third.csv": b"1,2"}
    refusal = service.http.post("/v1/datasets", content=zipped(files))
    assert "'third.csv'" in problem(refusal, 422, "invalid_dataset")
    transfers = []
    with (
        Client(service.url, on_transfer=transfers.append) as client,
        pytest.raises(InvalidDatasetError, match=r"'third\.csv'"),
    ):
        client.upload_dataset(write_folder(tmp_path, files))
    assert transfers == []


def test_a_calibration_set_reaches_the_job_and_its_cache_key(service, tmp_path):
    onnx.save(perceptron(), model := tmp_path / "model.onnx")
    options = {**OPTIONS, "backend_options": {"ops": ["Gemm"]}, "precision": "int8"}
    with Client(service.url) as client:
        for optimize, count in itertools.product((seamline.optimize, client.optimize), (4, 8)):
            calibration = write_samples(tmp_path / "set.zip", rows(count))
            found = optimize(model, tmp_path / "out", options, calibration=calibration).precision.quantisation
            assert (found.layers, found.calibration_samples) == (("second", "fourth"), count * 3 // 4)
        request = {"model_id": client.upload_model(model).id, **options}
    problem(service.http.post("/v1/jobs", json=request), 422, "samples_needed")
