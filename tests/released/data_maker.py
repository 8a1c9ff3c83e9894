"""How sqlite.tar.xz and postgresql.tar.xz were made. Never make them again with later code.

Copy this file into a checkout of release 0.1.0 (commit 424f81c), and run it with that checkout's Python:

    PYTHONPATH=. python data_maker.py sqlite.tar.xz
    PYTHONPATH=. .ci/with-servers python data_maker.py postgresql.tar.xz    # needs that server's pg_dump

Each holds what an API process and two workers left when all were killed: a data folder, or `dump.sql` and the
bucket's objects under `blobs`. The label `left` names the jobs:

    succeeded   Its webhook got a 503, and the second attempt waits in DBOS's tables.
    running     Of its four shared builds, DBOS has at least one finished, one running and one queued.
    queued      Five alike, of four priorities. The first has a webhook, and the others idempotency keys.
    waiting     Queued, for a backend that neither worker offered.
    cancelled   Its webhook was never tried.
"""

import contextlib
import io
import os
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import obstore
import onnx.parser
import sqlalchemy as sa

from tests.api.project import MODEL, OPTIONS, npz
from tests.jobs.receiver import SECRET, receiver
from tests.service import running_service, wait_until
from tests.store.backing import ON_SERVERS

FOUR_ENGINES = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 20]>
    main (float[2, 4] x) => (float[2, 4] y) {
        a = Relu(x)     b = Sin(a)
        c = Neg(b)      d = Sin(c)
        e = Abs(d)      f = Sin(e)
        y = Exp(f)
    }""").SerializeToString()
# `seamline worker`, which would store this machine's name.
WORKER = "import socket; socket.gethostname = lambda: 'host'; import seamline.__main__"
SETTINGS = {
    "workers": 0,
    "worker_backends": "tensorrt-rtx,op-list",
    "webhook_hosts": "127.0.0.1",
    "webhook_retry_seconds": [120],
}


def dataset():
    """That release took the two .npz files, and passed over the others without a word."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for rows in (1, 3):
            archive.writestr(f"rows{rows}.npz", npz(x=np.full((rows, 4), rows, np.float32)))
        archive.writestr("labels.csv", "cat,dog")
        with archive.open("statistics/mean.npy", "w") as member:
            np.save(member, np.zeros(4))
    return buffer.getvalue()


@contextlib.contextmanager
def two_workers(service):
    """They end by kill -9."""
    command = [sys.executable, "-c", WORKER, "worker"]
    workers = [subprocess.Popen(command, env=service.environment) for _ in range(2)]
    try:
        wait_until(lambda: len(service.http.get("/v1/workers").json()) == 2, "the workers")
        yield
    finally:
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.wait()


def builds_are_in_every_state(store):
    table = "dbos.workflow_status" if ON_SERVERS else "workflow_status"
    with store.database.read() as connection:
        states = connection.scalars(sa.text(f"SELECT status FROM {table} WHERE name = 'build'"))
        return set(states) == {"SUCCESS", "PENDING", "ENQUEUED"}


def leave_jobs(service, store, webhook):
    http = service.http

    def upload(path, content):
        return http.post(path, content=content).raise_for_status().json()["id"]

    def submit(left, request, headers=None):
        answer = http.post("/v1/jobs", json=request | {"labels": {"left": left}}, headers=headers)
        return f"/v1/jobs/{answer.raise_for_status().json()['id']}"

    request = OPTIONS | {
        "model_id": upload("/v1/models?name=net.onnx", MODEL),
        "dataset_id": upload("/v1/datasets?name=set.zip", dataset()),
        "min_partition_size": 1,
    }
    four_engines = {
        "model_id": upload("/v1/models?name=four.onnx", FOUR_ENGINES),
        "exclude_ops": ["Sin"],
        "min_partition_size": 1,
        "targets": ["sm89"],
    }
    with two_workers(service):
        succeeded = submit("succeeded", request | webhook)
        assert http.get(f"{succeeded}?wait=120").json()["state"] == "succeeded"
        wait_until(lambda: http.get(f"{succeeded}/webhook").json()["attempts"], "the first attempt")
        running = submit("running", four_engines)
        while not builds_are_in_every_state(store):
            assert not http.get(running).json()["ended_at"], "It was too quick. Try again."
            time.sleep(0.01)
    submit("queued", request | webhook)
    for priority in (-5, 50, 0, 10):
        submit("queued", request | {"priority": priority}, {"Idempotency-Key": f"priority {priority}"})
    # That release had no limit on a list.
    unserved = {"backend": "static-shape", "backend_options": {}, "exclude_ops": ["Cos"] * 50_001}
    assert http.get(submit("waiting", request | unserved)).json()["waiting_for"]
    http.post(f"{submit('cancelled', request | webhook)}/cancel").raise_for_status()
    assert http.get(running).json()["state"] == "running"
    assert builds_are_in_every_state(store), "A build ended before the kill. Try again."


def dump(backing, folder):
    folder.mkdir()
    command = ["pg_dump", "--inserts", "--no-owner", "--no-privileges", backing["SEAMLINE_DATABASE_URL"]]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines(True)
    # Only psql knows these two.
    (folder / "dump.sql").write_text(
        "".join(line for line in lines if not line.startswith(("\\restrict", "\\unrestrict")))
    )
    bucket = obstore.store.from_url(
        backing["SEAMLINE_BLOB_URL"],
        endpoint=os.environ["TEST_S3_ENDPOINT"],
        access_key_id=os.environ["TEST_S3_ACCESS_KEY_ID"],
        secret_access_key=os.environ["TEST_S3_SECRET_ACCESS_KEY"],
        client_options={"allow_http": True},
    )
    for stored in bucket.list().collect():
        path = folder / "blobs" / stored["path"]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bucket.get(stored["path"]).bytes())
    return folder


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(target):
    with (
        tempfile.TemporaryDirectory(prefix="seamline-") as folder,
        receiver(503) as (url, _),
        running_service(Path(folder), **SETTINGS) as service,
        service.open_store() as store,
        tarfile.open(target, "w:xz") as archive,
    ):
        leave_jobs(service, store, {"webhook": {"url": url, "secret": SECRET}})
        service.kill()
        # While the store is open: closing the last connection would fold SQLite's log into its file.
        data = dump(service.backing, Path(folder, "dump")) if ON_SERVERS else Path(folder, "data")
        archive.add(data, "data", filter=anonymous)


if __name__ == "__main__":
    main(sys.argv[1])
