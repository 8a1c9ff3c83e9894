"""What lies behind the console in its tests, and the models and jobs that they share."""

import functools

import numpy as np
import onnx
import onnx.parser

from seamline.report.html import render_html
from seamline.store.tables import artifacts
from tests.service import TIMEOUT

PROJECT = "vision"
NAME = "<img src=x onerror=alert(1)>.onnx"
OPTIONS = {"dims": {"batch": [1, 2, 4]}, "min_partition_size": 1}
# No worker serves it, so such a job stays queued and costs nothing.
IDLE_BACKEND = "static-shape"

NET = """
<ir_version: 9, opset_import: ["": 18]>
net (float[batch, 8] x) => (float[batch, 8] y, int64[2, n] in_x, int64[2, m] in_a) {
    [layer] a = MatMul (x, w)
    [squash] y = Tanh (a)
    [find_x] in_x = NonZero (x)
    [find_a] in_a = NonZero (a)
}
"""


class Site:
    def __init__(self, service, store, proxy, issuer, folder):
        self.service, self.store, self.proxy, self.issuer, self.folder = service, store, proxy, issuer, folder
        self.url = proxy.url
        self.key = self.make_key("admin")
        self.http = service.client(self.key)

    def close(self):
        self.http.close()

    def make_key(self, role, project=PROJECT):
        return self.store.keys.create(project, role)[1]

    def get(self, path, **query):
        return self.http.get(f"/v1/{path}", params=query).raise_for_status().json()

    def model(self, name=NAME, scale=1.0):
        """The same graph, with its weights times `scale`."""
        model = onnx.parser.parse_model(NET)
        weights = np.random.default_rng(0).standard_normal((8, 8), np.float32) * np.float32(scale)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        onnx.save(model, self.folder / name)
        return self.folder / name

    @functools.cached_property
    def samples(self):
        np.savez(self.folder / "samples.npz", x=np.random.default_rng(1).standard_normal((4, 8), np.float32))
        return self.folder / "samples.npz"

    def upload(self, kind, path):
        answer = self.http.post(f"/v1/{kind}", params={"name": path.name}, content=path.read_bytes())
        return answer.raise_for_status().json()["id"]

    @functools.cached_property
    def model_id(self):
        return self.upload("models", self.model())

    @functools.cached_property
    def dataset_id(self):
        return self.upload("datasets", self.samples)

    def submit(self, **changes):
        request = {"model_id": self.model_id, **OPTIONS, **changes}
        return self.http.post("/v1/jobs", json=request).raise_for_status().json()

    def queue(self, **changes):
        return self.submit(backend=IDLE_BACKEND, **changes)

    def run(self, **changes):
        """Without `changes`, all but the first such job reuse its result."""
        job = self.get(f"jobs/{self.submit(dataset_id=self.dataset_id, **changes)['id']}", wait=TIMEOUT)
        assert job["state"] == "succeeded", job["error"]
        return job

    def amend_report(self, job, **fields):
        """Store the job's report with what only a machine with a GPU would have found."""
        report = self.store.jobs.report(PROJECT, job["id"]).model_copy(update=fields)
        for name, text in (("report.json", report.model_dump_json()), ("report.html", render_html(report))):
            (self.folder / name).write_text(text)
            with self.store.blobs.storing(PROJECT, self.folder / name, None) as (connection, blob):
                row = (artifacts.c.job_id == job["id"]) & (artifacts.c.name == name)
                connection.execute(artifacts.update().where(row).values(sha256=blob.sha256, size=blob.size))
