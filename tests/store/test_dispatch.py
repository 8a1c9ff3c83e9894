import threading

import pytest
import sqlalchemy as sa

from seamline.errors import QuotaError
from seamline.schema.options import Options
from seamline.store.dispatch import jobs_queue
from seamline.store.needs import Needs
from seamline.store.sweep import sweep
from seamline.store.workflows import UNROUTED, candidate_id, workflows
from tests.store.backing import ON_SERVERS
from tests.store.fixtures import (
    PROJECT,
    add_model,
    dequeue,
    enlist,
    result_of,
    start,
    submit,
    wait_for,
    worker_of,
)

RTX = {"backend": "tensorrt-rtx"}
CPU = worker_of("cpu", ("tensorrt-rtx", "op-list"))
ADA = worker_of("ada", ("tensorrt-rtx", "tensorrt"), "sm89")
HOPPER = worker_of("hopper", ("tensorrt",), "sm90")


def workflow(store, id):
    return store.workflows.find([id]).get(id)


def change_workflows(store, **changes):
    with store.database.write() as connection:
        connection.execute(workflows.update().values(**changes))


def lose(store, worker_id):
    store.workers.expire(worker_id)
    assert store.review.note_lost_workers(trust_silence=False) == {worker_id}


@pytest.mark.parametrize(
    ("options", "takers", "lack"),
    [
        (RTX, ["cpu", "ada"], None),
        (RTX | {"targets": ["sm75", "sm120"]}, ["cpu", "ada"], None),
        (RTX | {"gates": {"engines_executed": True}}, ["cpu", "ada"], None),
        (RTX | {"gates": {"min_speedup": 2}, "targets": ["sm89", "sm86"]}, [], "compute capability sm86"),
        (RTX | {"gates": {"min_verification_level": "engine"}, "targets": ["sm90"]}, [], "capability sm90"),
        (RTX | {"gates": {"min_verification_level": "network"}, "targets": ["sm90"]}, ["cpu", "ada"], None),
        ({"backend": "op-list", "candidates": [{}, {"backend": "tensorrt"}]}, [], "'op-list' and 'tensorrt'"),
        ({"backend": "op-list", "gates": {"min_speedup": 2}}, ["cpu"], None),
        ({"backend": "tensorrt"}, ["ada", "hopper"], None),
        ({"backend": "tensorrt", "targets": ["sm90"]}, ["hopper"], None),
        ({"backend": "tensorrt", "targets": ["sm90", "sm89"]}, ["ada", "hopper"], None),
        ({"backend": "tensorrt", "targets": ["sm90", "sm80"]}, [], "compute capability sm80"),
        ({"backend": "tensorrt", "targets": ["sm80"], "kind": "plan"}, ["ada", "hopper"], None),
        ({"backend": ["tensorrt", "op-list"]}, [], "backends 'op-list' and 'tensorrt'"),
    ],
)
def test_work_goes_to_the_workers_that_can_do_it(options, takers, lack):
    needs, workers = Needs.of(Options.parse(options)), [ADA, CPU, HOPPER]
    assert [worker.id for worker in needs.takers(workers)] == takers
    assert needs.lack(workers) is None if lack is None else needs.lack(workers).endswith(lack)


def test_a_gpu_serves_a_job_only_with_the_same_versions_and_while_it_is_not_draining():
    needs = Needs.of(Options.parse(RTX | {"gates": {"engines_executed": True}}))
    assert needs.gpus(CPU, [CPU, ADA]) == {"": ADA}
    assert needs.lack([CPU]) == "a worker with the backend 'tensorrt-rtx' and a GPU"
    assert needs.gpus(CPU, [worker_of("h100", gpu="sm90"), ADA]) == {"": ADA}, "it loads no such engine"
    newer = ADA.model_copy(update={"versions": {"onnx": "2"}})
    assert (needs.gpus(CPU, [CPU, newer]), needs.takers([CPU, newer])) == ({}, [newer])
    assert needs.lack([CPU, ADA.model_copy(update={"draining": True})])


def test_a_job_goes_to_a_free_cpu_worker_first_and_follows_the_free_slots(store):
    for worker in (ADA, CPU):
        store.workers.beat(worker, 600)
    first, second, classic = submit(store, **RTX), submit(store, **RTX), submit(store, backend="tensorrt")

    def queues_after(worker):
        store.dispatch.route(worker)
        return [workflow(store, job.id).queue_name for job in (first, second, classic)]

    cpu, ada = jobs_queue(CPU), jobs_queue(ADA)
    assert queues_after(ADA) == [UNROUTED, UNROUTED, ada]
    assert queues_after(CPU) == [cpu, cpu, ada]
    start(store, first.id, "cpu")
    assert queues_after(ADA) == [cpu, ada, ada]
    assert queues_after(CPU) == [cpu, cpu, ada]


def test_a_dead_draining_or_unfit_worker_gets_nothing(store):
    job = submit(store)
    unfit = worker_of("unfit", backends=["op-list"])
    for worker, seconds in (
        (unfit, 600),
        (worker_of("dead"), -1),
        (worker_of("leaving", draining=True), 600),
    ):
        store.workers.beat(worker, seconds)
        store.dispatch.route(worker)
        assert workflow(store, job.id).queue_name == UNROUTED
        assert start(store, job.id, worker.id) is None
        store.dispatch.hand_back(job.id, worker.id)


def test_a_job_waits_while_one_like_it_runs_and_blocks_no_other(store):
    model = add_model(store).id
    first, repeat = submit(store, model_id=model), submit(store, model_id=model, labels={"a": "b"})
    other = submit(store, model_id=model, seed=1)
    assert start(store, first.id)
    assert start(store, repeat.id) is None
    store.dispatch.hand_back(repeat.id, "w1")
    store.dispatch.route(worker_of())
    assert [workflow(store, job.id).queue_name for job in (repeat, other)] == [
        UNROUTED,
        jobs_queue(worker_of()),
    ]
    store.jobs.cancel(PROJECT, first.id)
    assert start(store, repeat.id)


def test_a_stale_worker_can_neither_log_nor_publish_nor_hand_back(store):
    job = submit(store)
    stale = start(store, job.id, enlist(store, "frozen"))
    enlist(store, "frozen", seconds=-1)
    assert not store.review.note_lost_workers(trust_silence=False), "silence proves nothing after an outage"
    assert store.review.note_lost_workers(trust_silence=True) == {"frozen"}
    assert (store.jobs.get(PROJECT, job.id).state, workflow(store, job.id).status) == ("queued", "ENQUEUED")
    fresh = start(store, job.id)

    assert (store.dispatch.held("frozen"), store.dispatch.held("w1")) == (set(), {job.id})
    store.dispatch.log(stale, ["Too late."])
    store.dispatch.hand_back(job.id, "frozen", "Too late.")
    assert not store.results.publish(stale, result_of(store, {"stale": b"1"}))
    assert store.results.publish(fresh, result_of(store, {"fresh": b"2"}))
    assert not store.results.publish(fresh, result_of(store, {"again": b"3"}))
    assert [artifact.name for artifact in store.jobs.artifacts(PROJECT, job.id)] == ["fresh"]
    assert not any("Too late." in event.message for event in store.jobs.events(PROJECT, job.id))


def test_handing_a_job_back_neither_counts_as_a_lost_worker_nor_forgives_one(store):
    job = submit(store)
    for number in range(3):
        for _ in range(2):
            assert start(store, job.id)
            store.dispatch.hand_back(job.id, "w1", "Its worker is stopping.")
        assert start(store, job.id, enlist(store, f"victim{number}"))
        lose(store, f"victim{number}")
    job = store.jobs.get(PROJECT, job.id)
    assert (job.state, job.error.code, job.attempts) == ("failed", "worker_lost", 9)


def test_candidates_come_before_other_jobs_keep_to_one_gpu_and_wait_like_jobs(store, open_store):
    job, urgent = submit(store, backend="tensorrt"), submit(store, priority=100)
    claim = start(store, job.id, enlist(store, backends=["tensorrt"], gpu="sm89"))
    store.dispatch.add_candidates(claim, ["fp16", "int8"])
    fp16, int8 = (workflow(store, candidate_id(job.id, number)).priority for number in range(2))
    assert int8 < fp16 < workflow(store, urgent.id).priority

    change_workflows(store, status="SUCCESS")
    store.workers.beat(worker_of(draining=True), 600)
    device = HOPPER.device.model_copy(update={"name": "Another"})
    store.workers.beat(HOPPER.model_copy(update={"device": device}), 600)
    assert start(store, candidate_id(job.id, 0), "hopper") is None
    store.dispatch.hand_back(candidate_id(job.id, 0), "hopper")
    store.review.review_waiting()
    assert store.jobs.get(PROJECT, job.id).waiting_for.endswith("and the GPU A GPU")


def test_each_candidate_counts_in_the_queue_so_that_a_pool_grows_for_it(store):
    job = submit(store)
    store.dispatch.add_candidates(start(store, job.id), ["fp32", "fp16", "bf16"])
    start(store, candidate_id(job.id, 0))
    submit(store)
    (depth,) = store.metrics.queues()
    assert (depth.queued, depth.running) == (3, 1)
    assert 0 <= depth.longest_wait_seconds < 3600


def test_a_job_that_had_not_begun_is_not_blamed_for_a_lost_worker(store):
    job = submit(store)
    for number in range(3):
        dequeue(store, job.id, enlist(store, f"victim{number}"))
        lose(store, f"victim{number}")
    assert (store.jobs.get(PROJECT, job.id).state, workflow(store, job.id).recovery_attempts) == ("queued", 0)


@pytest.mark.parametrize(("at_first", "later"), [([], {}), (["L4"], {"sm89": "L4"})])
def test_a_gpu_that_comes_late_times_no_candidate(store, at_first, later):
    def add_gpu(name):
        device = ADA.device.model_copy(update={"name": name})
        store.workers.beat(ADA.model_copy(update={"id": name, "device": device}), 600)

    for name in at_first:
        add_gpu(name)
    job = submit(store, **RTX, targets=["sm89"])
    store.dispatch.add_candidates(start(store, job.id), ["fp32", "fp16"])
    add_gpu("L40S")
    claim = start(store, candidate_id(job.id, 0), "L40S")
    assert {target: device.name for target, device in claim.devices.items()} == later


@pytest.mark.skipif(not ON_SERVERS, reason="about PostgreSQL's locks")
def test_a_worker_that_publishes_just_behind_the_loss_of_its_job_changes_nothing(store, monkeypatch):
    job = submit(store)
    claim, result, send = start(store, job.id), result_of(store, {"a": b"1"}), store.signals.send
    stale = threading.Thread(target=store.results.publish, args=(claim, result))

    def send_once_it_waits(connection, topic):
        if stale.ident is None:
            stale.start()
            wait_for(lambda: store.database.rows(sa.text("SELECT 1 FROM pg_locks WHERE NOT granted")))
        send(connection, topic)

    monkeypatch.setattr(store.signals, "send", send_once_it_waits)
    store.dispatch.hand_back(job.id, "w1", "Its worker was lost.", lost=True)
    stale.join()
    assert (store.jobs.get(PROJECT, job.id).state, store.jobs.artifacts(PROJECT, job.id)) == ("queued", ())


def test_cancelling_takes_a_job_out_of_its_queue(store):
    job = store.jobs.cancel(PROJECT, submit(store).id)
    assert workflow(store, job.id).status == "CANCELLED"


def test_a_job_whose_workflow_broke_fails(store):
    job = submit(store)
    change_workflows(store, status="ERROR")
    store.review.match_workflows()
    assert store.jobs.get(PROJECT, job.id).error.code == "internal_error"


def test_a_sweep_forgets_old_workflows_but_none_of_an_open_job(store):
    ended, waiting = store.jobs.cancel(PROJECT, submit(store).id), submit(store)
    change_workflows(store, created_at=0)
    sweep(store)
    assert set(store.workflows.find([ended.id, waiting.id])) == {waiting.id}


def test_a_job_says_what_it_waits_for_until_that_comes_or_time_is_up(store, open_store):
    served, hopeless = (submit(store, backend="tensorrt", targets=[gpu]) for gpu in ("sm89", "sm90"))
    assert served.waiting_for == "a worker with the backend 'tensorrt'"
    assert "900 s" in served.message
    enlist(store, backends=["tensorrt"], gpu="sm89")
    store.review.review_waiting()
    assert store.jobs.get(PROJECT, served.id).waiting_for is None
    assert store.jobs.get(PROJECT, hopeless.id).waiting_for.endswith("compute capability sm90")
    assert {depth.capability: depth.queued for depth in store.metrics.queues()} == {
        "tensorrt@sm89": 1,
        "tensorrt@sm90": 1,
    }

    open_store(no_worker_seconds=0.001).review.review_waiting()
    assert store.jobs.get(PROJECT, served.id).state == "queued"
    assert store.jobs.get(PROJECT, hopeless.id).error.code == "no_worker"


def test_artifacts_over_the_quota_are_not_published_in_part(open_store):
    store = open_store(max_stored_bytes=50)
    job = submit(store)
    with pytest.raises(QuotaError):
        store.results.publish(start(store, job.id), result_of(store, {"a": b"1", "b": bytes(50)}))
    assert store.jobs.artifacts(PROJECT, job.id) == ()
    assert store.projects.usage(PROJECT).stored_bytes == 5
