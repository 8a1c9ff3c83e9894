import hashlib
import math
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from seamline.errors import (
    ConflictError,
    DamagedFileError,
    DiskFullError,
    InputError,
    MisconfiguredError,
    NotFoundError,
    QuotaError,
)
from seamline.store.blobs import PREFIX
from seamline.store.objects import Objects
from seamline.store.settings import ServiceSettings
from tests.store.fixtures import (
    INSPECTION,
    PROJECT,
    add_dataset,
    add_model,
    file_of,
    finished,
    submit,
    unused_blob,
)


def locations(store):
    return [location for batch in store.objects.older_than(math.inf, PREFIX) for location in batch]


@pytest.mark.parametrize("final", [False, True])
def test_a_blob_comes_back_whole_and_by_range(store, final):
    content = random.Random(0).randbytes(9 * 2**20)
    blob = unused_blob(store, file_of(store, content), final=final)
    assert (blob.sha256, blob.size) == (hashlib.sha256(content).hexdigest(), len(content))
    for start, end in [(0, None), (5, 6), (7, 7), (2**20 - 1, 3 * 2**20), (len(content) - 1, 2**40)]:
        assert b"".join(store.blobs.stream(PROJECT, blob.sha256, start, end)) == content[start:end]


def test_an_empty_file_is_a_blob(store):
    assert store.blobs.read(PROJECT, unused_blob(store, file_of(store, b"")).sha256) == b""


def test_like_files_that_arrive_together_are_stored_once(store):
    with ThreadPoolExecutor(6) as threads:
        models = list(threads.map(lambda _: add_model(store), range(6)))
    assert len({model.id for model in models}) == len(locations(store)) == 1
    assert store.projects.usage(PROJECT).stored_bytes == len(b"model")


def test_projects_share_no_blob_and_no_cache_entry(store, tmp_path):
    model = add_model(store)
    store.cache.put(PROJECT, "key", file_of(store, b"engine"), job=submit(store))
    assert not store.cache.get("../speech", "key", tmp_path / "engine")
    assert store.models.touch("../speech", model.id) is None
    with pytest.raises(NotFoundError):
        store.blobs.read("../speech", model.id)
    add_model(store, project="../speech")
    assert len({location.split("/")[1] for location in locations(store)}) == 2
    assert store.cache.get(PROJECT, "key", tmp_path / "engine")
    assert (tmp_path / "engine").read_bytes() == b"engine"


@pytest.mark.parametrize("left", [b"MODEL", b"mo", b"", None])
def test_a_damaged_blob_is_never_handed_on_and_a_new_upload_mends_it(store, tmp_path, left):
    model, (location,) = add_model(store), locations(store)
    store.objects.delete(location) if left is None else store.objects.put(location, file_of(store, left))
    with pytest.raises(DamagedFileError, match="upload it again"):
        store.blobs.fetch(PROJECT, model.id, tmp_path / "model")
    assert not (tmp_path / "model").exists()
    assert store.blobs.read(PROJECT, add_model(store).id) == b"model"
    assert len(locations(store)) == 1


def test_a_blob_folder_that_is_not_mounted_says_so_and_damages_nothing(store, tmp_path):
    if store.objects.folder is None:
        pytest.skip("The blobs are on S3.")
    model, (location,) = add_model(store), locations(store)
    away = (store.objects.folder / PREFIX).rename(store.objects.folder.parent / "away")
    with pytest.raises(MisconfiguredError, match="Mount it"):
        store.blobs.fetch(PROJECT, model.id, tmp_path / "model")
    away.rename(store.objects.folder / PREFIX)
    add_model(store)
    assert locations(store) == [location], "a damaged blob would have been replaced"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_a_clear_error(store, tmp_path):
    (tmp_path / "full").symlink_to("/dev/full")
    with pytest.raises(DiskFullError, match="disk is full"):
        store.blobs.fetch(PROJECT, add_model(store).id, tmp_path / "full")


def test_models_are_paged_newest_first_and_keep_their_inspection(store):
    ids = [add_model(store, bytes([number])).id for number in range(5)]
    first = store.models.list(PROJECT, limit=3)
    rest = store.models.list(PROJECT, limit=3, cursor=first.next_cursor)
    listed = first.items + rest.items
    assert sorted(model.id for model in listed) == sorted(ids)
    assert [m.created_at for m in listed] == sorted((m.created_at for m in listed), reverse=True)
    assert rest.next_cursor is None
    assert store.models.inspection(PROJECT, ids[0]) == INSPECTION


def test_what_a_job_needs_cannot_be_deleted_until_it_ends(store):
    model, dataset = add_model(store), add_dataset(store)
    job = submit(store, model_id=model.id, dataset_id=dataset.id)
    for sources, id in ((store.models, model.id), (store.datasets, dataset.id)):
        with pytest.raises(ConflictError, match=job.id):
            sources.delete(PROJECT, id)
    store.jobs.cancel(PROJECT, job.id)
    store.models.delete(PROJECT, model.id)
    store.datasets.delete(PROJECT, dataset.id)
    assert store.projects.usage(PROJECT).stored_bytes == 0


def test_the_quota_counts_models_and_artifacts_and_deleting_frees_it_at_once(open_store):
    store = open_store(max_stored_bytes=100)
    job = finished(store, {"bundle.zip": bytes(90)})
    with pytest.raises(QuotaError, match="would store 105 bytes, and may store 100"):
        add_model(store, bytes(10))
    assert add_model(store).size == 5, "uploading what is stored takes no room"
    assert add_model(store, bytes(10), project="speech").size == 10
    store.jobs.delete(PROJECT, job.id)
    add_model(store, bytes(10))
    assert store.projects.usage(PROJECT).stored_bytes == 15


def test_fetching_over_a_linked_file_leaves_the_stored_one_whole(store, tmp_path):
    (tmp_path / "first").write_bytes(b"first")
    (tmp_path / "second").write_bytes(b"second")
    first, second = (unused_blob(store, tmp_path / name, "a", final=True) for name in ("first", "second"))
    store.blobs.fetch("a", second.sha256, tmp_path / "first")
    assert store.blobs.read("a", first.sha256) == b"first"


def test_a_linked_blob_is_checked_later_and_a_new_upload_mends_it(store, tmp_path):
    model, (location,) = add_model(store), locations(store)
    store.blobs.link(PROJECT, model.id, tmp_path / "whole")
    store.blobs.check(PROJECT, model.id, tmp_path / "whole")
    store.objects.put(location, file_of(store, b"MODEL"))
    store.blobs.link(PROJECT, model.id, tmp_path / "damaged")
    with pytest.raises(DamagedFileError, match="upload it again"):
        store.blobs.check(PROJECT, model.id, tmp_path / "damaged")
    assert store.blobs.read(PROJECT, add_model(store).id) == (tmp_path / "whole").read_bytes() == b"model"


def test_a_blob_folder_that_cannot_be_made_is_a_clear_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=r"SEAMLINE_BLOB_URL.*cannot hold blobs"):
        Objects(ServiceSettings(data_dir=tmp_path, blob_url=str(tmp_path / "file" / "blobs")))
