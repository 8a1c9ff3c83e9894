import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from seamline.client import Client
from seamline.errors import ConflictError, InputError, NotFoundError, PreconditionError
from seamline.releases.aliases import Aliases, Condition
from seamline.releases.change import Origin
from tests.api.project import problem
from tests.jobs.receiver import SECRET

PRODUCTION = "/v1/releases/encoder/aliases/production"


def release(project, job_id, name="encoder", **headers):
    return project.http.post("/v1/releases", json={"name": name, "job_id": job_id}, headers=headers)


def move(project, version, **headers):
    return project.http.put(PRODUCTION, json={"version": version}, headers=headers)


@pytest.fixture
def job_id(project):
    return project.finished_job({"bundle.zip": b"engines"}, dataset_id=project.add_dataset())


@pytest.fixture
def releases(api, project, job_id):
    """The client's calls, with three versions of 'encoder'."""
    with Client(api.url, key=project.store.keys.create(project.name, "admin")[1]) as client:
        for _ in range(3):
            client.releases.create("encoder", job_id)
        yield client.releases


def test_racing_creations_get_distinct_numbers_and_a_deleted_one_is_never_given_again(project, job_id):
    with ThreadPoolExecutor(6) as threads:
        made = list(threads.map(lambda _: release(project, job_id).json()["version"], range(6)))
    assert sorted(made) == [1, 2, 3, 4, 5, 6]
    for version in made:
        assert project.http.delete(f"/v1/releases/encoder/{version}").status_code == 204
    assert project.http.get("/v1/releases").json()["items"] == []
    response = release(project, job_id)
    assert (response.status_code, response.headers["location"]) == (201, "/v1/releases/encoder/7")
    assert release(project, job_id, "other").json()["version"] == 1


def test_a_repeated_idempotency_key_changes_nothing(project, job_id):
    key = {"Idempotency-Key": "one"}
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda _: release(project, job_id, **key), range(4)))
    assert {answer.json()["version"] for answer in answers} == {1}
    assert sum("idempotent-replayed" in answer.headers for answer in answers) == 3
    assert "different request" in problem(release(project, job_id, "other", **key), 409, "conflict")

    for version in (1, 2, 3):
        release(project, job_id)
        move(project, version)
    conditions = key | {"If-Match": '"3"'}
    first, again = (project.http.post(f"{PRODUCTION}/rollback", headers=conditions) for _ in range(2))
    assert first.json() == again.json() == project.http.get(PRODUCTION).json()
    assert first.json()["version"] == 2
    problem(move(project, 1, **key), 409, "conflict")


def test_only_a_compile_that_succeeded_and_still_has_its_model_can_be_released(project, job_id):
    assert "is a plan" in problem(release(project, project.finished_job(kind="plan")), 409, "conflict")
    queued = project.submit()
    assert "is queued" in problem(release(project, queued), 409, "conflict")
    project.http.post(f"/v1/jobs/{queued}/cancel")
    assert "is cancelled" in problem(release(project, queued), 409, "conflict")
    problem(release(project, "job_00"), 404, "not_found")
    assert project.http.delete(f"/v1/models/{project.add_model()}").status_code == 204
    assert "Upload the same file again" in problem(release(project, job_id), 409, "conflict")
    project.add_model()
    assert release(project, job_id).json()["version"] == 1


@pytest.mark.parametrize("name", ["", "a@b", "a/b", "..", "-a", "a b", "a\n", "é", "a" * 101])
def test_a_name_that_routes_or_references_would_misread_is_refused(project, name):
    assert "cannot name a release" in problem(release(project, "job_00", name), 422, "invalid_input")


def test_conditions_on_a_move(project, releases):
    for alias in ("7", "aliases", "a@b"):
        response = project.http.put(f"/v1/releases/encoder/aliases/{alias}", json={"version": 1})
        assert "cannot name an alias" in problem(response, 422, "invalid_input")
    assert "Its latest is 3" in problem(move(project, 4), 404, "not_found")
    problem(move(project, True), 422, "invalid_input")
    problem(move(project, 1, **{"If-None-Match": '"1"'}), 422, "invalid_input")
    for tag in ("*", '"1"'):
        assert "does not exist" in problem(move(project, 1, **{"If-Match": tag}), 412, "precondition_failed")
    assert move(project, 1, **{"If-None-Match": "*"}).headers["etag"] == '"1"'
    problem(move(project, 2, **{"If-None-Match": "*"}), 412, "precondition_failed")
    # An unset shell variable must not turn the condition off.
    for tag in ("", '""', '"2"', '"11"', "abc"):
        problem(move(project, 2, **{"If-Match": tag}), 412, "precondition_failed")
    for tag in ("*", '"1"', 'W/"1"', "1", '"9", "1"'):
        assert move(project, 1, **{"If-Match": tag}).json()["number"] == 1


def test_of_many_racing_promotions_one_wins(project, releases):
    etag = {"If-Match": move(project, 1).headers["etag"]}
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda n: move(project, 2 + n % 2, **etag), range(8)))
    assert sorted(answer.status_code for answer in answers) == [200] + [412] * 7
    (winner,) = (answer.json()["version"] for answer in answers if answer.is_success)
    assert [each.version for each in releases.history("encoder@production")] == [winner, 1]


def test_an_alias_behaves_as_a_stack_of_versions_under_any_moves_and_rollbacks(project, releases):
    aliases, origin, chance = Aliases(project.store), Origin(project.name, "test"), random.Random(0)
    stack, where = [], (origin, "encoder", "production")
    for _ in range(60):
        if chance.random() < 0.5:
            aliases.move(*where, version := chance.randint(1, 3), Condition())
            stack += [version] if stack[-1:] != [version] else []
        elif len(stack) > 1:
            aliases.roll_back(*where, Condition())
            stack.pop()
        else:
            with pytest.raises(ConflictError if stack else NotFoundError):
                aliases.roll_back(*where, Condition())
            continue
        latest = aliases.get(project.name, "encoder", "production")
        assert (latest.version, latest.rollback_version) == (stack[-1], [None, *stack][-2])
    pages = project.http.get(f"{PRODUCTION}/history", params={"limit": 2}).json()
    rest = project.http.get(f"{PRODUCTION}/history", params={"cursor": pages["next_cursor"]}).json()
    assert [each["number"] for each in pages["items"] + rest["items"]] == list(range(latest.number, 0, -1))


def test_deleting_versions_and_aliases(project, releases):
    releases.promote("encoder@1", "production", expect="none")
    releases.promote("encoder@2", "staging")
    releases.promote("encoder@staging", "production", expect=1)
    (name,) = releases.names()
    assert (name.versions, name.latest_version, name.aliases) == (3, 3, {"production": 2, "staging": 2})
    for reference in ("encoder@2", "encoder@staging"):
        with pytest.raises(ConflictError, match="points to encoder@2"):
            releases.delete(reference)
    releases.delete("encoder@1")
    with pytest.raises(ConflictError, match="version 1, which was deleted"):
        releases.roll_back("encoder@production")
    with pytest.raises(PreconditionError):
        releases.delete_alias("encoder@production", expect=3)
    releases.delete_alias("encoder@production")
    with pytest.raises(NotFoundError, match="Valid choices: staging"):
        releases.get("encoder@production")
    assert [each["alias"] for each in project.http.get("/v1/releases/encoder/aliases").json()] == ["staging"]
    assert releases.roll_back("encoder@production").version == 2
    assert [each.aliases for each in releases.versions("encoder")] == [(), ("production", "staging")]
    with pytest.raises(InputError, match="no baseline"):
        releases.promote("encoder@3", "production", expect="baseline")


def test_a_name_has_a_limited_number_of_aliases(project, releases, monkeypatch):
    monkeypatch.setattr("seamline.releases.aliases.MOST_ALIASES", 2)
    aliases, origin = Aliases(project.store), Origin(project.name, "test")
    for alias, version in (("a", 1), ("b", 1), ("a", 2)):
        aliases.move(origin, "encoder", alias, version, Condition())
    with pytest.raises(ConflictError, match="which is the limit"):
        aliases.move(origin, "encoder", "c", 1, Condition())


def test_a_release_keeps_its_job_model_and_samples_and_then_lets_them_go(project, job_id):
    def stored():
        return project.http.get("/v1/usage").json()["stored_bytes"]

    before, made = stored(), release(project, job_id).json()
    assert stored() == before
    paths = (f"/v1/jobs/{job_id}", f"/v1/models/{made['model_id']}", f"/v1/datasets/{made['dataset_id']}")
    for path in paths:
        assert "encoder@1 keeps this" in problem(project.http.delete(path), 409, "conflict")
    # Another job that has the same bytes, as one that reused the result has.
    assert project.http.delete(f"/v1/jobs/{project.finished_job({'bundle.zip': b'engines'})}").is_success
    move(project, 1)
    part = project.http.get(
        "/v1/releases/encoder/production/artifacts/bundle.zip", headers={"Range": "bytes=3-"}
    )
    assert (part.content, part.headers["content-location"]) == (
        b"ines",
        "/v1/releases/encoder/1/artifacts/bundle.zip",
    )

    for path in (PRODUCTION, "/v1/releases/encoder/1", *paths):
        assert project.http.delete(path).status_code == 204
    assert stored() == 0
    with pytest.raises(NotFoundError):
        project.store.blobs.read(project.name, made["artifacts"][0]["sha256"])


def test_of_a_release_and_a_racing_deletion_only_one_happens(project):
    for number, noun in enumerate(("job", "model", "job", "model")):
        model_id = project.add_model(b"model %d" % number)
        ids = {"model": model_id, "job": project.finished_job(model_id=model_id)}
        with ThreadPoolExecutor(2) as threads:
            creation = threads.submit(release, project, ids["job"])
            deletion = threads.submit(project.http.delete, f"/v1/{noun}s/{ids[noun]}")
        assert (creation.result().status_code, deletion.result().status_code) in {
            (201, 409),
            (404, 204),
            (409, 204),
        }


def test_a_baseline_is_pinned_at_submission_and_kept_until_the_job_ends(project, new_project, job_id):
    def submit(baseline, owner=project, **headers):
        return owner.post_job(gates={"no_regression_against": baseline}, headers=headers)

    for each in (job_id, project.finished_job()):
        release(project, each)
    move(project, 1)
    job = submit("encoder@production", **{"Idempotency-Key": "gated"}).json()
    assert (job["baseline_release"], job["baseline_id"]) == ("encoder@1", job_id)
    move(project, 2)
    assert submit("encoder@production", **{"Idempotency-Key": "gated"}).json()["baseline_id"] == job_id
    assert project.http.delete("/v1/releases/encoder/1").status_code == 204
    assert "compared against" in problem(project.http.delete(f"/v1/jobs/{job_id}"), 409, "conflict")
    project.http.post(f"/v1/jobs/{job['id']}/cancel")

    for baseline, complaint in {
        "encoder@prod": "Valid choices: production",
        "encoder@1": "no version 1",
        "encoder@": "cannot name an alias",
        "encoder": "NAME@ALIAS",
    }.items():
        assert complaint in problem(submit(baseline), 422, "invalid_options")
    assert "no release named" in problem(submit("encoder@2", new_project()), 422, "invalid_options")


def test_the_projects_webhook_is_checked_and_its_secret_is_never_shown(project, releases):
    refused = project.http.put("/v1/webhook", json={"url": "http://localhost/", "secret": SECRET})
    assert "SEAMLINE_WEBHOOK_HOSTS" in problem(refused, 422, "invalid_options")
    assert move(project, 1).json()["webhook"] is None
    releases.set_webhook("http://127.0.0.1/hook", SECRET)
    answers = (move(project, 2), project.http.get("/v1/webhook"), project.http.get(f"{PRODUCTION}/history"))
    assert answers[0].json()["webhook"]["state"] == "pending"
    assert not any(SECRET[6:] in answer.text for answer in answers)
    releases.delete_webhook()
    with pytest.raises(NotFoundError):
        releases.webhook()
