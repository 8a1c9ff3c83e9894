import json
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from seamline.schema.progress import Progress
from seamline.store.tables import api_keys
from tests.api.project import OPTIONS, problem, report_json


def events_of(lines):
    """Each event's id and data."""
    for line in lines:
        if line.startswith("id: "):
            yield int(line[4:]), json.loads(next(lines).removeprefix("data: "))


def listed(project, **filters):
    return [job["id"] for job in project.http.get("/v1/jobs", params=filters).json()["items"]]


@pytest.mark.parametrize(
    ("changes", "status", "code", "words"),
    [
        ({"precison": "fp16"}, 422, "invalid_options", "Did you mean 'precision'?"),
        ({"precision": "fp4"}, 422, "invalid_options", "'fp16'"),
        ({"backend": "tensort"}, 422, "unknown_backend", "tensorrt-rtx"),
        ({"backend_options": {"opps": []}}, 422, "invalid_options", "'ops'"),
        ({"shapes": {"z": [1, 4]}}, 422, "invalid_options", "'z'"),
        ({"shapes": {"x": [1]}, "dims": {}}, 422, "invalid_options", "has rank 2"),
        ({"shapes": {"x": [1, 5]}, "dims": {}}, 422, "invalid_options", "fixes at 4"),
        ({"dims": {"batch": {"min": 9, "max": 2}}}, 422, "invalid_options", "min 9 is above max 2"),
        ({"dims": {}}, 422, "missing_range", "batch"),
        ({"labels": {"no spaces": "x"}}, 422, "invalid_options", "labels.no spaces: a name has up to 63"),
        ({"webhook": "https://elsewhere.example/"}, 422, "invalid_options", "SEAMLINE_WEBHOOK_HOSTS"),
        ({"gates": {"no_regression_against": "report.json"}}, 422, "invalid_options", "no job"),
        ({"model_id": "nothing"}, 404, "not_found", "no model"),
        ({"dataset_id": "nothing"}, 404, "not_found", "no dataset"),
        ({"exclude_ops": ["x" * 100_000]}, 413, "limit_exceeded", "SEAMLINE_MAX_JSON_BYTES"),
    ],
)
def test_a_bad_job_is_a_problem_and_nothing_is_queued(project, changes, status, code, words):
    assert words in problem(project.post_job(**changes), status, code)
    assert listed(project) == []


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b'{"seed": NaN}', b'{"model_id": "\\ud800"}', b"[" * 50_000]
)
def test_a_body_that_is_no_json_object_is_a_problem(project, body):
    assert "JSON" in problem(project.http.post("/v1/jobs", content=body), 422, "invalid_input")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_taken_as_editors_save_it_and_as_curl_labels_it(project, encoding):
    body = json.dumps({"model_id": project.add_model(), **OPTIONS, "precision": "FP16"}).encode(encoding)
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    response = project.http.post("/v1/jobs", content=body, headers=headers)
    assert response.json()["options"]["precision"] == "fp16"
    assert project.http.get(response.headers["location"]).json()["state"] == "queued"


def test_a_job_that_names_no_backend_gets_the_default(project):
    job = project.http.post("/v1/jobs", json={"model_id": project.add_model(), "dims": {"batch": 1}}).json()
    default = [backend["name"] for backend in project.http.get("/v1/backends").json() if backend["default"]]
    assert [job["options"]["backend"]] == default == ["tensorrt-rtx"]


def test_retried_submissions_with_one_idempotency_key_make_one_job(project, new_project):
    key = {"Idempotency-Key": "build-17"}
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: project.post_job(key), range(4)))
    assert [answer.json()["id"] for answer in answers] == listed(project) * 4
    assert sum("idempotent-replayed" in answer.headers for answer in answers) == 3
    problem(project.post_job(key, seed=1), 409, "conflict")
    assert new_project().post_job(key).json()["id"] not in listed(project)


def test_a_full_queue_says_when_to_try_again(project):
    jobs = [project.submit() for _ in range(8)]
    response = project.post_job()
    problem(response, 429, "queue_full")
    assert int(response.headers["retry-after"]) > 0
    assert project.http.post(f"/v1/jobs/{jobs[0]}/cancel").json()["state"] == "cancelled"
    project.submit()


def test_jobs_are_listed_newest_first_in_pages_and_by_filter(project):
    jobs = [project.submit(labels={"commit": f"a={n % 2}", "build": n}) for n in range(4)]
    plan = project.submit(kind="plan")
    project.http.post(f"/v1/jobs/{jobs[0]}/cancel")

    page = project.http.get("/v1/jobs?limit=3").json()
    assert [job["id"] for job in page["items"]] == [plan, jobs[3], jobs[2]]
    assert listed(project, cursor=page["next_cursor"]) == [jobs[1], jobs[0]]
    assert listed(project, state="cancelled") == [jobs[0]]
    assert listed(project, kind="plan") == [plan]
    assert listed(project, model_id="other") == []
    assert listed(project, label="commit=a=1") == [jobs[3], jobs[1]]
    assert listed(project, label=["commit=a=1", "build=1"]) == [jobs[1]]


@pytest.mark.parametrize(
    "query", ["sate=failed", "state=done", "label=x", "label=a=1&label=a=2", "cursor=x", "limit=0"]
)
def test_a_filter_that_cannot_be_honoured_is_refused_not_ignored(project, query):
    problem(project.http.get(f"/v1/jobs?{query}"), 422, "invalid_input")


def test_waiting_returns_when_the_wait_is_over_or_the_job_has_ended(project):
    claim = project.claim(project.submit())
    path = f"/v1/jobs/{claim.job.id}"
    assert project.http.get(f"{path}?wait=0.2").json()["state"] == "running"
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(project.http.get, f"{path}?wait=100000")
        project.http.get(f"{path}?wait=0.1")
        project.finish(claim)
        assert waiting.result().json()["state"] == "succeeded"


def test_events_arrive_as_they_happen_and_resume_after_the_last_one_seen(project):
    claim = project.claim(project.submit())
    path = f"/v1/jobs/{claim.job.id}"
    message = "Node 'a\n\nid: 99\ndata: b'"
    with project.http.stream("GET", f"{path}/events") as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        events = events_of(response.iter_lines())
        assert [next(events)[1]["state"] for _ in range(2)] == ["queued", "running"]
        project.store.dispatch.log(claim, [Progress(stage="build", fraction=0.5, message=message)])
        seen, event = next(events)
        assert (seen, event["stage"], event["message"]) == (3, "build", message)

    with project.http.stream("GET", f"{path}/events", headers={"Last-Event-ID": "3"}) as response:
        project.finish(claim)
        assert [(id, event["state"]) for id, event in events_of(response.iter_lines())] == [(4, "succeeded")]
    assert project.http.get(f"{path}/events", headers={"Last-Event-ID": "4"}).status_code == 204

    page = project.http.get(f"{path}/log?limit=3").json()
    rest = project.http.get(f"{path}/log", params={"cursor": page["next_cursor"]}).json()
    assert [event["id"] for event in page["items"] + rest["items"]] == [1, 2, 3, 4]
    assert rest["next_cursor"] is None


@pytest.mark.parametrize("ending", ["revoked_at", "expires_at"])
def test_a_key_that_ends_while_it_follows_a_job_gets_nothing_more(project, ending):
    claim, reader = project.claim(project.submit()), project.client("read")
    path, key_id = f"/v1/jobs/{claim.job.id}", reader.get("/v1/me").json()["actor"].removeprefix("key:")
    with ThreadPoolExecutor(1) as pool, reader.stream("GET", f"{path}/events") as response:
        waiting = pool.submit(reader.get, f"{path}?wait=100000")
        events = events_of(response.iter_lines())
        assert [next(events)[1]["state"] for _ in range(2)] == ["queued", "running"]
        with project.store.database.write() as connection:
            connection.execute(api_keys.update().where(api_keys.c.id == key_id).values({ending: 1}))
        project.finish(claim)
        assert list(events) == []
        problem(waiting.result(), 401, "unauthenticated")


def test_nothing_that_an_unfinished_job_needs_can_be_deleted(project):
    model_id, job_id = project.add_model(), project.submit()
    for path in (f"/v1/models/{model_id}", f"/v1/jobs/{job_id}"):
        problem(project.http.delete(path), 409, "conflict")
    project.http.post(f"/v1/jobs/{job_id}/cancel")
    for path in (f"/v1/models/{model_id}", f"/v1/jobs/{job_id}"):
        assert project.http.delete(path).status_code == 204
        problem(project.http.get(path), 404, "not_found")


@pytest.mark.parametrize("last", ["jobs", "models", "datasets"])
def test_when_a_deletion_is_answered_the_bytes_are_gone(project, last):
    ids = {"jobs": project.finished_job(), "models": project.add_model(), "datasets": project.add_dataset()}
    for kind in sorted(ids, key=last.__eq__):
        assert any(project.store.objects.older_than(math.inf, f"projects/{project.name}"))
        assert project.http.delete(f"/v1/{kind}/{ids[kind]}").status_code == 204
    assert not any(project.store.objects.older_than(math.inf, f"projects/{project.name}"))


def test_two_jobs_are_compared_and_a_baseline_must_be_the_projects_own(project, new_project):
    before = project.finished_job({"report.json": report_json(engines=1)})
    after = project.finished_job(
        {"report.json": report_json(engines=3)}, gates={"no_regression_against": before}
    )
    diff = project.http.get(f"/v1/jobs/{after}/diff", params={"against": before}).json()
    assert (diff["before"]["engines"], diff["after"]["engines"]) == (1, 3)

    other = new_project()
    problem(other.post_job(gates={"no_regression_against": before}), 422, "invalid_options")
    problem(other.http.get(f"/v1/jobs/{other.finished_job()}/diff?against={before}"), 404, "not_found")


def test_an_id_comes_first_in_its_document_for_scripts_that_cut_it_out(project):
    ids = {"models": project.add_model(), "datasets": project.add_dataset(), "jobs": project.submit()}
    for kind, id in ids.items():
        assert project.http.get(f"/v1/{kind}/{id}").text.split('"')[3] == id
