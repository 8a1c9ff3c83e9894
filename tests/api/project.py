"""A project on a running API. Where a test is not about uploads or workers, it fills the store directly."""

import hashlib
import io
import secrets

import numpy as np
import onnx

from seamline.schema.description import DatasetDescription, Inspection, ModelDescription, SampleDescription
from seamline.schema.job import Artifact
from seamline.schema.report import Report, Summary, Verification
from seamline.schema.tensor import Tensor
from seamline.store.results import Result
from tests.store.fixtures import enlist, start

MODEL = onnx.parser.parse_model(
    """
    <ir_version: 10, opset_import: ["" : 20]>
    main (float[batch, 4] x) => (float[batch, 4] y) {
        [first] a = Relu(x)
        [middle] b = Sin(a)
        [last] y = Neg(b)
    }
    """
).SerializeToString()
OPTIONS = {"backend": "op-list", "backend_options": {"ops": ["Relu", "Neg"]}, "dims": {"batch": [1, 2, 4]}}

DESCRIPTION = ModelDescription(
    inputs=[Tensor(name="x", dtype="float32", shape=["batch", 4])],
    outputs=[Tensor(name="y", dtype="float32", shape=["batch", 4])],
    opsets={"ai.onnx": 20},
    ir_version=10,
    nodes=3,
    operators={"Relu": 1, "Sin": 1, "Neg": 1},
    weight_bytes=0,
    has_data_dependent_shapes=False,
)


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def npz(**arrays):
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def problem(response, status, code):
    """Check that the answer is this problem, and return its detail."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    document = response.json()
    assert (document["status"], document["code"]) == (status, code), document
    assert document["request_id"] == response.headers["x-request-id"]
    return document["detail"]


def report_json(engines=1):
    report = Report(
        kind="compile",
        provisional=False,
        summary=Summary(nodes=3, engines=engines, flop_share=0.5),
        source_sha256=sha256(MODEL),
        model=DESCRIPTION,
        options={},
        versions={},
        toolchains=(),
        partitions=(),
        fallbacks=(),
        verification=Verification(outcome="passed"),
    )
    return report.model_dump_json().encode()


class Project:
    def __init__(self, service, store, name, folder):
        self.name, self.store, self._service, self._folder = name, store, service, folder
        self._clients = []
        self.http = self.client("admin")

    def client(self, role):
        self._clients.append(self._service.client(self.store.keys.create(self.name, role)[1]))
        return self._clients[-1]

    def close(self):
        for client in self._clients:
            client.close()

    def add_model(self, data=MODEL):
        inspection = Inspection(
            description=DESCRIPTION, tensor_names=["x", "a", "b", "y"], node_names=["first", "middle", "last"]
        )
        return self.store.models.add(self.name, self._file(data), inspection, name="model.onnx").id

    def add_dataset(self):
        sample = SampleDescription(name="one", arrays=[Tensor(name="x", dtype="float32", shape=[2, 4])])
        path = self._file(npz(x=np.ones((2, 4), np.float32)))
        return self.store.datasets.add(self.name, path, DatasetDescription(samples=[sample])).id

    def post_job(self, headers=None, **changes):
        return self.http.post(
            "/v1/jobs", json={"model_id": self.add_model(), **OPTIONS, **changes}, headers=headers
        )

    def submit(self, **changes):
        response = self.post_job(**changes)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def claim(self, job_id):
        return start(self.store, job_id, enlist(self.store, "test", 3600, backends=["op-list"]))

    def finish(self, claim, files=None):
        artifacts = []
        for name, data in {"report.json": report_json(), **(files or {})}.items():
            blob = self.store.blobs.put(self.name, self._file(data), job_id=claim.job.id)
            artifacts.append(Artifact(name=name, size=blob.size, sha256=blob.sha256))
        assert self.store.results.publish(claim, Result(artifacts=tuple(artifacts)))
        return claim.job.id

    def finished_job(self, files=None, **changes):
        return self.finish(self.claim(self.submit(**changes)), files)

    def _file(self, data):
        path = self._folder / secrets.token_hex(4)
        path.write_bytes(data)
        return path
