import signal
from urllib.parse import urlsplit

import pytest

from tests.jobs.cluster import is_gone, running_cluster
from tests.jobs.receiver import SECRET, receiver
from tests.jobs.relay import Relay
from tests.store.backing import ON_SERVERS
from tests.store.fixtures import PROJECT, wait_for

ENGINES = ["Mul", "Sigmoid", "Tanh"]


def operators(builds):
    return [build.operator for build in builds]


def test_after_kill_9_a_restart_finishes_jobs_and_webhooks_and_repeats_no_finished_build(tmp_path, pace):
    # The long timeout shows that a restart on the same machine waits for nobody's silence.
    settings = {"webhook_hosts": ["127.0.0.1"], "webhook_secret": SECRET, "worker_timeout_seconds": 3000}
    with running_cluster(tmp_path, **settings) as cluster, receiver(500, 200) as (url, _):
        store, worker = cluster.store, cluster.start_worker(webhook_retry_seconds=[3])
        job = cluster.submit(**pace.options(hold=["Tanh"]))
        (build,) = cluster.wait_for_builds(job, lambda: pace.builds("Tanh"))
        hooked = store.jobs.cancel(PROJECT, cluster.submit(webhook=url).id)
        wait_for(lambda: store.jobs.delivery(PROJECT, hooked.id).attempts)

        worker.kill()
        wait_for(lambda: is_gone(build.pid))
        pace.go()
        cluster.start_worker(webhook_retry_seconds=[3])

        assert cluster.succeeded(job).attempts == 2
        assert cluster.engines(job) == ENGINES
        assert operators(pace.builds()) == ["Mul", "Sigmoid", "Tanh", "Tanh"]
        assert not (store.settings.data_dir / "workers" / worker.id).exists()
        wait_for(lambda: store.jobs.delivery(PROJECT, hooked.id).state == "delivered")


def test_builds_spread_over_workers_and_a_frozen_workers_job_and_build_move_on(tmp_path, pace):
    with running_cluster(tmp_path, worker_timeout_seconds=10) as cluster:
        workers = [cluster.start_worker(), cluster.start_worker()]
        job = cluster.submit(**pace.options(hold=["Sigmoid", "Tanh"]))
        cluster.wait_for_builds(job, lambda: pace.builds("Sigmoid") and pace.builds("Tanh"))
        held = pace.builds("Sigmoid") + pace.builds("Tanh")
        assert {build.worker_pid for build in held} == {worker.pid for worker in workers}

        frozen, other = sorted(workers, key=lambda worker: worker.id != cluster.job(job).worker_id)
        # Frozen inside a write, it would hold SQLite's only lock.
        with cluster.store.database.write():
            frozen.send_signal(signal.SIGSTOP)
        pace.go()
        done = cluster.succeeded(job)
        assert done.worker_id == other.id
        assert cluster.engines(job) == ENGINES
        lost = [build.operator for build in held if build.worker_pid == frozen.pid]
        assert operators(pace.builds()) == sorted(ENGINES + lost)

        log = cluster.log(job)
        frozen.send_signal(signal.SIGCONT)
        wait_for(lambda: not list(cluster.store.settings.data_dir.glob("workers/*/*/")))
        wait_for(lambda: len(cluster.store.workers.live()) == 2)
        frozen.terminate()
        assert frozen.wait(120) == 0
        assert (cluster.job(job), cluster.log(job)) == (done, log)


def test_candidates_spread_over_workers_and_a_death_repeats_only_its_own(tmp_path, pace):
    with running_cluster(tmp_path, worker_timeout_seconds=15) as cluster:
        workers = {worker.pid: worker for worker in (cluster.start_worker(), cluster.start_worker())}
        # One engine each, for the operator that is left.
        others = [[name for name in ENGINES if name != own] for own in ENGINES]
        candidates = [{"exclude_ops": names} for names in others]
        job = cluster.submit(**pace.options(hold=["Sigmoid", "Tanh"]), candidates=candidates)
        cluster.wait_for_builds(job, lambda: pace.builds("Sigmoid") and pace.builds("Tanh"))
        (finished,), held = pace.builds("Mul"), pace.builds("Sigmoid") + pace.builds("Tanh")
        assert {build.worker_pid for build in held} == set(workers)

        (lost,) = (build for build in held if build.worker_pid == finished.worker_pid)
        workers[lost.worker_pid].kill()
        wait_for(lambda: is_gone(lost.pid))
        pace.go()
        done = cluster.succeeded(job)

        assert operators(pace.builds()) == sorted([*ENGINES, lost.operator])
        report = cluster.store.jobs.report(PROJECT, job.id)
        assert [each.options["exclude_ops"] for each in report.candidates] == others
        assert cluster.engines(job) == [ENGINES[report.choice.candidate]]
        assert (done.attempts, done.progress, report.timings["build"] > 0) == (1, 1, True)
        assert cluster.succeeded(cluster.submit(**done.options)).reused_from == job.id


def test_sigterm_lets_a_job_finish_or_hands_it_back_without_blame(tmp_path, pace):
    with running_cluster(tmp_path, max_attempts=1, worker_timeout_seconds=120) as cluster:
        hasty = cluster.start_worker(drain_seconds=0)
        job = cluster.submit(**pace.options(hold=["Tanh"]))
        cluster.wait_for_builds(job, lambda: pace.builds("Tanh"))
        hasty.terminate()
        assert hasty.wait(120) == 0
        assert (cluster.job(job).state, cluster.store.workers.live()) == ("queued", ())

        patient = cluster.start_worker(drain_seconds=600)
        cluster.wait_for_builds(job, lambda: len(pace.builds("Tanh")) == 2)
        later = cluster.submit(**pace.options())
        patient.terminate()
        wait_for(lambda: cluster.store.workers.live()[0].draining)
        pace.go()
        assert patient.wait(120) == 0
        assert (cluster.job(job).state, cluster.job(later).state) == ("succeeded", "queued")
        assert "Traceback" not in hasty.log.read_text() + patient.log.read_text()


@pytest.mark.skipif(not ON_SERVERS, reason="needs .ci/with-servers")
def test_a_job_outlasts_outages_of_the_database_and_the_blob_store(tmp_path, pace):
    with running_cluster(tmp_path, worker_timeout_seconds=120) as cluster:
        urls = {name: cluster.backing[f"SEAMLINE_{name.upper()}"] for name in ("database_url", "s3_endpoint")}
        with (
            Relay(urlsplit(urls["database_url"]).port) as database,
            Relay(urlsplit(urls["s3_endpoint"]).port) as s3,
        ):
            worker = cluster.start_worker(
                database_url=database.redirect(urls["database_url"]),
                s3_endpoint=s3.redirect(urls["s3_endpoint"]),
            )
            job = cluster.submit(**pace.options(hold=["Tanh"]))
            cluster.wait_for_builds(job, lambda: pace.builds("Tanh"))
            database.cut()
            s3.cut()
            pace.go()
            wait_for(lambda: "Waiting out an outage" in worker.log.read_text())
            refused = s3.refused
            database.mend()
            wait_for(lambda: s3.refused > refused + 8)
            assert cluster.job(job).state == "running"
            s3.mend()

            assert cluster.succeeded(job).attempts == 1
            assert cluster.engines(job) == operators(pace.builds()) == ENGINES
