import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from seamline.errors import ConflictError, InputError, InvalidOptionsError, NotFoundError, QueueFullError
from seamline.schema.job import JobRequest, Webhook
from seamline.schema.options import Options
from seamline.schema.progress import Progress
from seamline.store import ServiceSettings
from seamline.store.webhooks import check_webhook
from tests.store.fixtures import PROJECT, add_dataset, add_model, enlist, finished, result_of, start, submit

SECRET = "whsec_" + "A" * 43 + "="


def test_a_job_keeps_its_options_and_gets_the_default_backend(store):
    given = {"dims": {"batch": [1, 2, 8]}, "precision": "FP16", "gates": {"max_engines": 2}}
    job = submit(store, model_id=add_model(store).id, labels={"build": 17}, priority=3, **given)
    assert Options.parse(job.options) == Options.parse(given | {"backend": "tensorrt-rtx"})
    assert (job.labels, job.priority, job.model_name) == ({"build": "17"}, 3, "model.onnx")


@pytest.mark.parametrize("call", ["get", "cancel", "delete", "events", "artifacts", "report", "delivery"])
def test_another_projects_job_looks_like_none(store, call):
    job = finished(store, {"report.json": b"{}"})
    with pytest.raises(NotFoundError, match="There is no job"):
        getattr(store.jobs, call)("speech", job.id)
    assert store.jobs.list("speech").items == ()
    assert store.jobs.get(PROJECT, job.id) == job


def test_a_job_cannot_name_another_projects_model_or_baseline(store):
    job = finished(store, {"report.json": b"{}"})
    with pytest.raises(NotFoundError, match="no model"):
        submit(store, "speech", model_id=job.model_id)
    with pytest.raises(InvalidOptionsError, match="no_regression_against"):
        submit(store, "speech", gates={"no_regression_against": job.id})


def test_retries_with_one_key_make_one_job_even_at_once(store):
    request = JobRequest(model_id=add_model(store).id)
    with ThreadPoolExecutor(6) as threads:
        made = list(threads.map(lambda _: store.jobs.submit(PROJECT, request, idempotency_key="k"), range(6)))
    assert len({one.job.id for one in made}) == sum(one.created for one in made) == 1
    with pytest.raises(ConflictError, match="different request"):
        store.jobs.submit(PROJECT, request.model_copy(update={"priority": 1}), idempotency_key="k")
    add_model(store, project="speech")
    assert store.jobs.submit("speech", request, idempotency_key="k").created


def test_a_full_queue_refuses_only_its_own_project(open_store):
    store = open_store(max_queued_jobs=2)
    first, _ = submit(store), submit(store)
    with pytest.raises(QueueFullError, match="SEAMLINE_MAX_QUEUED_JOBS"):
        submit(store)
    submit(store, "speech")
    store.jobs.cancel(PROJECT, first.id)
    assert submit(store).state == "queued"


def test_pages_follow_every_filter_and_ignore_later_jobs(store):
    model = add_model(store).id
    made = [
        submit(store, model_id=model, kind=("plan", "compile")[n % 2], labels={"a": n % 3, "b": n % 4})
        for n in range(13)
    ]
    store.jobs.cancel(PROJECT, made[6].id)
    cases = [
        ({}, range(13)),
        ({"kind": "plan"}, range(0, 13, 2)),
        ({"state": "cancelled"}, [6]),
        ({"labels": {"a": "0"}, "state": "queued"}, [0, 3, 9, 12]),
        ({"labels": {"a": "0", "b": "0"}, "model_id": model}, [0, 12]),
        ({"labels": {"a": "0"}, "state": "cancelled", "kind": "plan"}, [6]),
        ({"labels": {"a": "1"}, "state": "cancelled"}, []),
        ({"kind": "compile", "state": "cancelled"}, []),
        ({"model_id": "other"}, []),
    ]
    for filters, expected in cases:
        page = store.jobs.list(PROJECT, limit=2, **filters)
        seen, late = list(page.items), submit(store, model_id=model)
        while page.next_cursor:
            page = store.jobs.list(PROJECT, limit=2, cursor=page.next_cursor, **filters)
            seen += page.items
        assert [job.id for job in seen] == [made[n].id for n in reversed(expected)]
        store.jobs.delete(PROJECT, store.jobs.cancel(PROJECT, late.id).id)


def test_a_made_up_cursor_is_bad_input(store):
    for listing in (store.jobs.list, store.models.list):
        with pytest.raises(InputError, match="cursor"):
            listing(PROJECT, cursor="nan_\0")


def test_any_text_can_be_stored_and_looked_for(store):
    text = "'; -- \0 \U0001f600 %_"
    job = submit(store, labels={"note": text}, exclude_nodes=[text])
    assert store.jobs.list(PROJECT, labels={"note": text}).items[0].labels == {"note": text}
    assert job.options["exclude_nodes"] == [text]
    with pytest.raises(NotFoundError):
        store.jobs.get(PROJECT, text + "\ud800")


def test_the_log_tells_the_whole_life_and_resumes_anywhere(store):
    enlist(store)
    job = submit(store)
    claim = start(store, job.id)
    store.dispatch.log(claim, [Progress(stage="build", fraction=0.5, message="Building p0."), "A note."])
    running = store.jobs.get(PROJECT, job.id)
    assert (running.stage, running.progress, running.message) == ("build", 0.5, "A note.")
    with pytest.raises(ConflictError, match="running"):
        store.jobs.artifact(PROJECT, job.id, "a")
    store.results.publish(claim, result_of(store, {"a": b"1"}))
    events = store.jobs.events(PROJECT, job.id)
    assert [(event.id, event.type, event.state) for event in events] == [
        (1, "state", "queued"),
        (2, "state", "running"),
        (3, "progress", "running"),
        (4, "log", "running"),
        (5, "state", "succeeded"),
    ]
    assert store.jobs.events(PROJECT, job.id, after=3) == events[3:]


def test_an_ended_job_stays_as_it_is_and_only_such_a_job_is_deleted(store):
    done = finished(store, {"report.json": b"{}"})
    assert store.jobs.cancel(PROJECT, done.id) == done
    later = submit(store, gates={"no_regression_against": done.id})
    with pytest.raises(ConflictError, match="Cancel it first"):
        store.jobs.delete(PROJECT, later.id)
    with pytest.raises(ConflictError, match="compared against"):
        store.jobs.delete(PROJECT, done.id)


def test_a_change_wakes_a_watcher_on_another_connection(store, open_store):
    job, other, woken = submit(store), open_store(), threading.Event()
    with other.signals.subscribe(job.id, woken.set):
        assert woken.wait(60), "a subscriber is woken when listening begins"
        woken.clear()
        store.jobs.cancel(PROJECT, job.id)
        assert woken.wait(60)


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://ci.example.com/hook", True),
        ("https://CI.example.com:8443/hook", True),
        ("https://a.b.hooks.example.com", True),
        ("http://build:8080/x", True),
        ("http://build/x", False),
        ("https://hooks.example.com", False),
        ("https://otherhooks.example.com", False),
        ("https://ci.example.com.example.org", False),
        ("https://ci.example.com@example.org", False),
        ("ftp://ci.example.com", False),
        ("https://ci.example.com:x", False),
        ("ci.example.com", False),
    ],
)
def test_a_webhook_is_accepted_only_for_an_allowed_host(url, allowed):
    settings = ServiceSettings(webhook_hosts="ci.example.com *.hooks.example.com build:8080")
    if allowed:
        assert check_webhook(Webhook(url=url, secret=SECRET), settings)[1] == bytes(32)
    else:
        with pytest.raises(InvalidOptionsError, match=r"webhook\.url"):
            check_webhook(Webhook(url=url, secret=SECRET), settings)


def test_a_webhook_needs_a_secret_which_is_never_shown(open_store):
    store = open_store(webhook_hosts=["ci.example.com"])
    with pytest.raises(InvalidOptionsError, match="SEAMLINE_WEBHOOK_SECRET"):
        submit(store, webhook="https://ci.example.com")
    job = submit(store, webhook={"url": "https://ci.example.com", "secret": SECRET})
    assert SECRET not in job.model_dump_json() + store.jobs.delivery(PROJECT, job.id).model_dump_json()


@pytest.mark.parametrize(
    "filters",
    [
        {"labels": {"a": "0"}, "state": "queued"},
        {"labels": {"a": "0", "b": "0"}},
        {"kind": "compile", "state": "queued"},
    ],
)
def test_no_pair_of_filters_finds_another_projects_job(store, filters):
    job = submit(store, labels={"a": 0, "b": 0})
    assert store.jobs.list(PROJECT, **filters).items == (job,)
    assert store.jobs.list("speech", **filters).items == ()


def test_a_waiting_job_keeps_its_calibration_set(store):
    dataset = add_dataset(store)
    assert submit(store, calibration_dataset_id=dataset.id).calibration_dataset_id == dataset.id
    with pytest.raises(ConflictError, match="needs this dataset"):
        store.datasets.delete(PROJECT, dataset.id)


def test_another_projects_dataset_is_no_calibration_set(store):
    dataset = add_dataset(store)
    with pytest.raises(NotFoundError, match="There is no dataset"):
        submit(store, "speech", calibration_dataset_id=dataset.id)
