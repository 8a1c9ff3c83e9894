import contextlib
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from seamline.errors import DiskFullError, JobCancelledError, QuotaError
from seamline.schema.api import UploadRequest
from seamline.schema.job import Artifact
from seamline.store import ServiceSettings, Store, tables
from seamline.store.results import Result
from tests.store.backing import ON_SERVERS
from tests.store.fixtures import (
    PROJECT,
    add_dataset,
    add_model,
    contents,
    file_of,
    finished,
    start,
    submit,
)


def delete(store, owner, id):
    with store.deleting(PROJECT):
        owner.delete(PROJECT, id)


def begin_upload(store, part):
    upload = store.uploads.begin(PROJECT, UploadRequest(kind="model", size=99, sha256="0" * 64))
    return store.uploads.append(PROJECT, upload.id, 0, file_of(store, part), None)


def test_a_job_and_its_model_leave_no_bytes(store):
    store.uploads.discard(PROJECT, begin_upload(store, b"mod").id)
    claim = start(store, (job := submit(store)).id)
    store.cache.put(PROJECT, "engine", file_of(store, b"engine"), job=job)
    store.blobs.put(PROJECT, file_of(store, b"a shared build's weights"), job_id=job.id)
    bundle = store.blobs.put(PROJECT, file_of(store, b"bundle"), job_id=job.id)
    store.results.publish(claim, Result(artifacts=(Artifact(name="bundle.zip", **vars(bundle)),)))

    delete(store, store.models, job.model_id)
    assert contents(store) == [b"bundle"]
    delete(store, store.jobs, job.id)
    assert contents(store) == []


def test_cache_entries_go_with_what_they_were_made_from(store):
    model, other, samples = add_model(store).id, add_model(store, b"other").id, add_dataset(store).id
    for key, request in {
        "plain": {"model_id": model},
        "verified": {"model_id": model, "dataset_id": samples},
        "calibrated": {"model_id": model, "calibration_dataset_id": samples, "precision": "int8"},
        "other's": {"model_id": other},
        "of 0.1.0": {"model_id": other},
    }.items():
        job = submit(store, **request)
        store.cache.put(PROJECT, key, file_of(store, key.encode()), job=job)
        store.jobs.cancel(PROJECT, job.id)
    with store.database.write() as connection:
        entries = tables.cache_entries
        connection.execute(entries.update().where(entries.c.key == "of 0.1.0").values(model_id=None))

    delete(store, store.datasets, samples)
    assert contents(store) == [b"model", b"other", b"other's", b"plain"]
    delete(store, store.models, model)
    assert contents(store) == [b"other", b"other's"]


def test_the_same_bytes_stay_for_whoever_else_needs_them(store):
    files = {name: name.encode() for name in ("ended", "model", "part", "reused", "unpublished", "own")}
    old = finished(store, files)
    finished(store, {"a": b"ended"})
    running = submit(store)
    begin_upload(store, b"part")
    store.blobs.put(PROJECT, file_of(store, b"unpublished"), job_id=running.id)
    assert store.blobs.keep(
        PROJECT, {store.jobs.artifact(PROJECT, old.id, "reused").sha256}, job_id=running.id
    )

    delete(store, store.jobs, old.id)
    assert contents(store) == [b"ended", b"model", b"part", b"reused", b"unpublished"]


def test_what_comes_too_late_or_over_the_quota_is_not_stored(open_store, monkeypatch):
    store = open_store(max_stored_bytes=6)
    job = store.jobs.cancel(PROJECT, submit(store).id)
    with pytest.raises(JobCancelledError):
        store.blobs.put(PROJECT, file_of(store, b"bundle"), job_id=job.id)
    with pytest.raises(JobCancelledError):
        store.cache.put(PROJECT, "key", file_of(store, b"engine"), job=job)
    put = store.objects.put

    def put_while_another_upload_takes_the_room(*arguments, **named):
        monkeypatch.undo()
        add_dataset(store, b"1")
        put(*arguments, **named)

    monkeypatch.setattr(store.objects, "put", put_while_another_upload_takes_the_room)
    with pytest.raises(QuotaError):
        add_dataset(store, b"2")
    assert contents(store) == [b"1", b"model"]


def test_bytes_that_are_stored_while_their_last_use_is_deleted_stay_whole(store):
    with ThreadPoolExecutor(1) as thread:
        for number in range(10):
            content = bytes([number])
            deleting = thread.submit(delete, store, store.models, add_model(store, content).id)
            dataset = add_dataset(store, content)
            deleting.result()
            assert store.blobs.read(PROJECT, dataset.id) == content


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", tmp_path]).returncode:
        pytest.skip("needs the right to mount a file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def fill(disk):
    with contextlib.suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(2**16))


@pytest.mark.skipif(ON_SERVERS, reason="about SQLite")
def test_a_full_disk_is_not_ready_and_deleting_mends_it_also_after_a_restart(small_disk):
    settings = ServiceSettings(data_dir=small_disk / "data")
    with Store.open(settings) as store:
        job = finished(store, {"bundle.zip": random.Random(0).randbytes(9 * 2**20)})
        store.check()
    fill(small_disk)
    with Store.open(settings) as store:
        fill(small_disk)
        with pytest.raises(DiskFullError):
            store.jobs.delete(PROJECT, job.id)
        delete(store, store.models, job.model_id)
        with pytest.raises(DiskFullError, match="Delete jobs"):
            store.check()
        for copy in settings.scratch_dir.iterdir():
            copy.unlink()
        fill(small_disk)
        delete(store, store.jobs, job.id)
        assert contents(store) == []
        store.check()
