import time

from seamline.jobs.monitor import WorkerMonitor
from tests.store.fixtures import PROJECT, enlist, start, submit, wait_for


def test_silence_counts_only_once_the_monitor_has_been_in_touch_for_a_timeout(open_store):
    store = open_store(worker_timeout_seconds=2)
    job = submit(store)
    start(store, job.id)
    enlist(store, seconds=-1)
    began = time.monotonic()
    with WorkerMonitor(store):
        wait_for(lambda: store.jobs.get(PROJECT, job.id).state == "queued")
    assert time.monotonic() - began >= 2
