"""An empty store, and short ways to put things into it."""

import contextlib
import math
import secrets
import time
from datetime import UTC, datetime

import pytest

from seamline.schema.description import DatasetDescription, Inspection, ModelDescription
from seamline.schema.device import Device
from seamline.schema.job import Artifact, JobRequest, Worker, WorkerBackend
from seamline.store import Store
from seamline.store.blobs import PREFIX
from seamline.store.results import Result
from seamline.store.workflows import workflows
from tests.store.backing import fresh_backing, settings_from

PROJECT = "vision"
INSPECTION = Inspection(
    description=ModelDescription(
        inputs=(),
        outputs=(),
        opsets={"ai.onnx": 21},
        ir_version=10,
        nodes=1,
        operators={"Relu": 1},
        weight_bytes=0,
        has_data_dependent_shapes=False,
    ),
    tensor_names=("x",),
    node_names=("relu",),
)


@pytest.fixture
def backing(tmp_path):
    with fresh_backing(tmp_path / "data") as variables:
        yield variables


@pytest.fixture
def open_store(backing):
    with contextlib.ExitStack() as stores:
        yield lambda **changes: stores.enter_context(Store.open(settings_from(backing, **changes)))


@pytest.fixture
def store(open_store):
    return open_store()


def wait_for(look, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


def file_of(store, content):
    path = store.settings.scratch_dir / secrets.token_hex(8)
    path.write_bytes(content)
    return path


def unused_blob(store, path, project=PROJECT, final=False):
    with store.blobs.storing(project, path, None, final=final) as (_, blob):
        return blob


def contents(store):
    batches = store.objects.older_than(math.inf, PREFIX)
    return sorted(b"".join(store.objects.stream(location)) for batch in batches for location in batch)


def add_model(store, content=b"model", project=PROJECT, name="model.onnx"):
    return store.models.add(project, file_of(store, content), INSPECTION, name=name)


def add_dataset(store, content=b"samples", project=PROJECT):
    return store.datasets.add(project, file_of(store, content), DatasetDescription(samples=()))


def submit(store, project=PROJECT, **request):
    """Unless the request says otherwise, a job that is like no other."""
    if "model_id" not in request:
        request = {"model_id": add_model(store, project=project).id, "cache": False} | request
    return store.jobs.submit(project, JobRequest.parse(request)).job


def worker_of(id="w1", backends=("tensorrt-rtx",), gpu=None, **changes):
    now = datetime.now(UTC)
    offers = [
        WorkerBackend(
            name=name, version="1", needs_gpu=name == "tensorrt", executes_engines="tensorrt" in name
        )
        for name in backends
    ]
    device = gpu and Device(name="A GPU", capability=gpu, memory_bytes=2**34, driver="13.0")
    fields = {"host": "here", "versions": {}, "slots": 1, "started_at": now, "seen_at": now}
    return Worker(id=id, backends=offers, device=device, **fields | changes)


def enlist(store, id="w1", seconds=600, **offer):
    store.workers.beat(worker_of(id, **offer), seconds)
    return id


def dequeue(store, workflow_id, worker_id):
    """What DBOS does when it gives a workflow to a worker."""
    c = workflows.c
    taken = {"status": "PENDING", "executor_id": worker_id, "recovery_attempts": c.recovery_attempts + 1}
    with store.database.write() as connection:
        connection.execute(workflows.update().where(c.workflow_uuid == workflow_id).values(**taken))


def start(store, job_id, worker_id=None):
    """Take the job as a worker would."""
    dequeue(store, job_id, worker_id := worker_id or enlist(store))
    return store.dispatch.start(job_id, worker_id)


def result_of(store, files, project=PROJECT):
    blobs = {name: unused_blob(store, file_of(store, content), project) for name, content in files.items()}
    return Result(artifacts=tuple(Artifact(name=name, **vars(blob)) for name, blob in blobs.items()))


def finished(store, files, **request):
    job = submit(store, **request)
    assert store.results.publish(start(store, job.id), result_of(store, files))
    return store.jobs.get(PROJECT, job.id)
