import itertools

from seamline.jobs.monitor import WorkerMonitor
from tests.jobs.cluster import running_cluster
from tests.store.fixtures import PROJECT, submit, wait_for


def test_a_job_waits_for_its_gpus_and_each_target_is_built_on_its_own(tmp_path, pace):
    with running_cluster(tmp_path, worker_timeout_seconds=10) as cluster:
        job = cluster.submit(**pace.options(), targets=["sm89", "sm90"])
        assert job.waiting_for == "a worker with the backend 'paced'"

        ada = cluster.start_worker("sm89", worker_backends=["paced"])
        plain = cluster.submit(backend="op-list", backend_options={"ops": ["Mul"]}, kind="plan")
        wait_for(lambda: cluster.job(job).waiting_for.endswith("a GPU of compute capability sm90"))
        assert (cluster.job(plain).state, pace.builds()) == ("queued", [])

        hopper = cluster.start_worker("sm90", worker_backends=["paced", "op-list"])
        assert cluster.succeeded(plain).worker_id == hopper.id
        cluster.succeeded(job)
        assert {(b.target, b.worker_pid) for b in pace.builds()} == {("sm89", ada.pid), ("sm90", hopper.pid)}
        for target in ("sm89", "sm90"):
            expected = [f"{operator} {target}" for operator in ("Mul", "Sigmoid", "Tanh")]
            assert cluster.engines(job, f"bundle-{target}.zip") == expected


def test_with_no_worker_at_all_a_job_fails_after_the_stated_time(open_store):
    store = open_store(no_worker_seconds=0.5, worker_timeout_seconds=2)
    job = submit(store, backend="tensorrt")
    assert "within 0.5 s" in job.message
    with WorkerMonitor(store):
        error = wait_for(lambda: store.jobs.get(PROJECT, job.id).error)
    assert error.code == "no_worker"
    assert "0.5 s for a worker with the backend 'tensorrt'" in error.detail


def test_projects_take_turns_and_priority_holds_across_backends_in_one_slot(tmp_path, pace):
    # A job that reuses a result needs no process, so each of these costs one.
    paced, listed = (
        pace.options() | {"kind": "plan"},
        {"backend": "op-list", "backend_options": {"ops": ["Mul"]}, "kind": "plan"},
    )
    with running_cluster(tmp_path) as cluster:
        plain = [cluster.submit(**paced) for _ in range(25)]
        urgent = cluster.submit(**listed, priority=1)
        last, first = cluster.submit(**paced, priority=-1), cluster.submit(**paced, priority=100)
        quiet = cluster.submit(project="quiet", **listed, priority=-100)
        cluster.start_worker()
        ended = [cluster.succeeded(job) for job in (first, urgent, *plain, last)]

        assert all(one.ended_at <= next.started_at for one, next in itertools.pairwise(ended))
        # Each turn is drawn at random, so this fails once in 2 ** 27 runs.
        assert cluster.succeeded(quiet, "quiet").started_at < ended[-1].started_at
