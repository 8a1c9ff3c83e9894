"""One worker process, shared by the tests, which none of their jobs may harm."""

import hashlib
import math

import onnx
import pytest
from standardwebhooks import Webhook

from seamline.store.blobs import PREFIX
from tests.jobs.cluster import CHAIN, is_gone, running_cluster
from tests.jobs.receiver import SECRET, receiver
from tests.store.fixtures import PROJECT, file_of, wait_for


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    settings = {"webhook_hosts": ["127.0.0.1"], "webhook_retry_seconds": [0.1, 0.1], "worker_slots": 2}
    with running_cluster(tmp_path_factory.mktemp("cluster"), **settings) as cluster:
        cluster.start_worker()
        yield cluster


def test_a_worker_lists_what_it_can_run(cluster):
    (worker,) = cluster.store.workers.live()
    backends = {backend.name: backend.version for backend in worker.backends}
    assert {"tensorrt-rtx", "op-list", "paced"} <= set(backends)
    assert backends["tensorrt-rtx"].startswith("1.")
    assert "tensorrt" not in backends or worker.device
    assert {"seamline", "onnx"} <= set(worker.versions)


def test_like_jobs_that_arrive_together_build_once_and_each_gets_whole_artifacts(cluster):
    store = cluster.store
    jobs = {name: cluster.submit(name, min_partition_size=1) for name in ("one.onnx", "other.onnx")}
    names = {job.id: name for name, job in jobs.items()}
    # Each is given a slot at once, and either may be the one that builds.
    first, repeat = sorted(map(cluster.succeeded, jobs.values()), key=lambda job: job.started_at)

    assert (first.summary.engines, first.progress, first.reused_from) == (1, 1.0, None)
    assert {"load", "build", "verify"} <= {event.stage for event in store.jobs.events(PROJECT, first.id)}
    assert (repeat.reused_from, repeat.summary) == (first.id, first.summary)
    report = store.jobs.report(PROJECT, repeat.id)
    assert (report.model_name, report.reused) == (names[repeat.id], (report.partitions[0].id,))
    assert first.id in report.notes[-1]
    assert report.verification.level == store.jobs.report(PROJECT, first.id).verification.level == "network"

    ours, theirs = (
        {one.name: one for one in store.jobs.artifacts(PROJECT, job.id)} for job in (first, repeat)
    )
    assert set(ours) == set(theirs) >= {"bundle.zip", "partitioned.onnx", "report.json", "report.html"}
    assert ours["bundle.zip"] == theirs["bundle.zip"]
    for artifact in (*ours.values(), *theirs.values()):
        assert hashlib.sha256(store.blobs.read(PROJECT, artifact.sha256)).hexdigest() == artifact.sha256


def test_engines_are_reused_within_a_project_unless_the_cache_is_off(cluster, pace):
    cluster.succeeded(cluster.submit(**pace.options()))
    assert len(pace.builds()) == 3

    gated = cluster.ended(cluster.submit(**pace.options(), gates={"max_engines": 1}))
    assert gated.error.code == "gate_failed"
    assert cluster.engines(gated) == ["Mul", "Sigmoid", "Tanh"], "a failed gate keeps the artifacts"
    assert len(pace.builds()) == 3

    assert cluster.succeeded(cluster.submit(**pace.options(), cache=False)).reused_from is None
    assert len(pace.builds()) == 6

    compilers = {build.pid for build in pace.builds()}
    assert cluster.succeeded(cluster.submit(project="speech", **pace.options()), "speech").reused_from is None
    assert len([build for build in pace.builds() if build.pid not in compilers]) == 3


def test_a_crash_fails_its_own_job_only_and_cancelling_stops_a_build(cluster, pace):
    held = cluster.submit(**pace.options(hold=["Tanh"]))
    (build,) = cluster.wait_for_builds(held, lambda: pace.builds("Tanh"))

    crashed = cluster.ended(cluster.submit(**pace.options(crash=True)))
    assert (crashed.error.code, crashed.attempts) == ("crashed", 1)
    assert "SIGABRT" in crashed.error.detail
    assert (cluster.job(held).state, cluster.job(held).stage) == ("running", "build")

    assert cluster.store.jobs.cancel(PROJECT, held.id).state == "cancelled"
    wait_for(lambda: is_gone(build.pid))
    wait_for(lambda: not list(cluster.store.settings.data_dir.glob("workers/*/*/")))
    assert cluster.store.jobs.artifacts(PROJECT, held.id) == ()


@pytest.mark.parametrize(
    ("statuses", "state", "attempts"),
    [((500, 503, 204), "delivered", 3), ((307,), "failed", 3), ((410,), "failed", 1)],
    ids=["fails twice", "redirects", "is gone"],
)
def test_a_webhook_is_signed_and_retried_and_follows_no_redirect(cluster, statuses, state, attempts):
    store = cluster.store
    with receiver(*statuses) as (url, requests):
        job = cluster.submit(backend="absent", labels={"by": "é"}, webhook={"url": url, "secret": SECRET})
        assert store.jobs.delivery(PROJECT, job.id).state == "waiting"
        job = store.jobs.cancel(PROJECT, job.id)
        wait_for(lambda: store.jobs.delivery(PROJECT, job.id).state == state)

    assert store.jobs.delivery(PROJECT, job.id).attempts == attempts
    assert [path for path, _, _ in requests] == ["/hook"] * attempts
    assert len({headers["webhook-id"] for _, headers, _ in requests}) == 1
    for _, headers, body in requests:
        message = Webhook(SECRET).verify(body, headers)
        assert (message["type"], message["data"]) == ("job.cancelled", job.model_dump(mode="json"))


@pytest.mark.parametrize("project", ["altered", "garbled"])
def test_a_damaged_model_fails_its_job_even_if_it_still_compiles(cluster, project):
    store = cluster.store
    cluster.succeeded(cluster.submit(project=project, kind="plan"), project)
    stored = (each for batch in store.objects.older_than(math.inf, f"{PREFIX}/{project}") for each in batch)
    model = onnx.parser.parse_model(CHAIN).SerializeToString()
    (location,) = (each for each in stored if hashlib.sha256(model).hexdigest() in each)
    altered = onnx.parser.parse_model(CHAIN.replace("Tanh", "Relu")).SerializeToString()
    store.objects.put(location, file_of(store, altered if project == "altered" else b"junk"))

    failed = cluster.ended(cluster.submit(project=project), project)
    assert failed.error.code == "damaged_file"
    assert not store.jobs.artifacts(project, failed.id)
    assert cluster.succeeded(cluster.submit(project=project), project).reused_from is None
