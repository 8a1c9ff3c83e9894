import base64

import pytest

from seamline.api.rates import RateLimiter
from seamline.errors import RateLimitError
from seamline.schema.access import ROLES
from tests.api.project import OPTIONS, problem, sha256

PUBLIC = {"get_health", "get_readiness", "get_report_schema", "follow_link"}
ADMIN = {"delete_model", "delete_dataset", "delete_job", "list_audit_entries", "get_metrics"}
ADMIN |= {"delete_release", "delete_alias"}
ADMIN |= {"set_project_webhook", "get_project_webhook", "delete_project_webhook"}


@pytest.fixture(scope="module")
def operations(api):
    paths = api.http.get("/openapi.json").json()["paths"]
    assert "/v1/jobs" in paths
    return [(method, path, entry) for path, methods in paths.items() for method, entry in methods.items()]


@pytest.fixture
def ids(project):
    """One of each thing that a route can name."""
    webhook = {"url": "http://127.0.0.1/", "secret": base64.b64encode(bytes(32)).decode()}
    upload = project.http.post("/v1/uploads", json={"size": 2, "sha256": sha256(b"up")}).json()
    job_id = project.finished_job(webhook=webhook)
    project.http.put("/v1/webhook", json=webhook).raise_for_status()
    project.http.post("/v1/releases", json={"name": "encoder", "job_id": job_id}).raise_for_status()
    project.http.put("/v1/releases/encoder/aliases/production", json={"version": 1}).raise_for_status()
    return {
        "model_id": project.add_model(),
        "dataset_id": project.add_dataset(),
        "job_id": job_id,
        "release": "encoder",
        "upload_id": upload["id"],
        "name": "report.json",
    }


def call(client, method, path, entry, ids):
    query = {"against": ids["job_id"], "offset": 0}
    required = [each["name"] for each in entry.get("parameters", []) if each["required"]]
    body = {
        "submit_job": {"model_id": ids["model_id"], **OPTIONS},
        "create_release": {"name": ids["release"], "job_id": ids["job_id"]},
        "move_alias": {"version": 1},
    }.get(entry["operationId"])
    path = path.replace("releases/{name}", "releases/{release}")
    params = {name: value for name, value in query.items() if name in required}
    return client.request(
        method, path.format(**ids, version=1, alias="production", file=ids["name"]), params=params, json=body
    )


def test_every_route_but_the_public_ones_needs_a_valid_key(api, project, operations, ids):
    assert {entry["operationId"] for _, _, entry in operations if not entry["security"]} == PUBLIC
    revoked = project.store.keys.create(project.name, "admin")[1]
    project.store.keys.revoke(revoked)
    expired = project.store.keys.create(project.name, "admin", seconds=-1)[1]
    for key in (None, "slk_unknown", revoked, expired):
        with api.client(key) as client:
            for method, path, entry in operations:
                if entry["security"]:
                    response = call(client, method, path, entry, ids)
                    assert response.status_code == 401, (method, path)
                    assert response.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize("role", ROLES)
def test_every_route_is_open_to_its_role_and_closed_to_lower_ones(project, operations, ids, role):
    client = project.client(role)
    for method, path, entry in operations:
        name = entry["operationId"]
        if name not in PUBLIC:
            reads = method in ("get", "head") or name.endswith("_link")
            needed = "admin" if name in ADMIN else "read" if reads else "submit"
            assert entry["x-role"] == needed
            status = call(client, method, path, entry, ids).status_code
            assert (status == 403) == (ROLES.index(role) < ROLES.index(needed)), (method, path, status)


def test_to_another_project_every_id_looks_like_one_that_never_was(project, new_project, operations, ids):
    other = new_project().http
    unknown = {name: value[:-4] + "0000" for name, value in ids.items()} | {"name": ids["name"]}
    for method, path, entry in operations:
        if entry["operationId"] in PUBLIC:
            continue
        theirs, nobodys = (call(other, method, path, entry, each) for each in (ids, unknown))
        if "{" not in path and entry["operationId"] not in ("submit_job", "create_release"):
            assert not any(secret in theirs.text for secret in (project.name, *ids.values())), path
            continue
        assert theirs.status_code == nobodys.status_code == 404, (method, path)
        if method != "head":
            detail = theirs.json()["detail"]
            for name, value in ids.items():
                detail = detail.replace(value, unknown[name])
            assert detail == nobodys.json()["detail"]

    # The same ids are good for their owner, and nothing above has removed them.
    for method, path, entry in operations:
        if method == "get" and entry["security"]:
            assert call(project.http, method, path, entry, ids).status_code == 200, path
    assert project.store.uploads.find(project.name, ids["upload_id"])


def test_keys_are_made_listed_and_revoked_on_the_command_line(api, store):
    made = api.command(
        "keys", "create", "--project", "vision", "--role", "READ", "--name", "CI", "--days", "7"
    )
    secret = made.stdout.strip()
    with api.client(secret) as client:
        caller = client.get("/v1/me").json()
        assert (caller["project"], caller["role"]) == ("vision", "read")
        key_id = caller["actor"].removeprefix("key:")
        assert api.command("keys", "revoke", key_id).returncode == 0
        assert "revoked" in problem(client.get("/v1/me"), 401, "unauthenticated")
    [_, row] = api.command("keys", "list", "--project", "vision").stdout.splitlines()
    assert row.split()[:4] == [key_id, "vision", "read", "revoked"]
    assert [entry.action for entry in store.audit.list("vision").items] == ["key.revoke", "key.create"]
    with store.database.read() as connection:
        assert secret[4:] not in str(connection.exec_driver_sql("SELECT * FROM api_keys").all())


def test_only_listed_origins_may_read_answers_even_errors(api):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, allowed in (
        ("https://portal.example.com", True),
        ("https://portal.example.com.evil.test", False),
    ):
        preflight = api.http.options("/v1/jobs", headers={"Origin": origin, **asking})
        refusal = api.http.get("/v1/jobs", headers={"Origin": origin})
        for response in (preflight, refusal):
            assert response.headers.get("access-control-allow-origin") == (origin if allowed else None)


def test_a_project_gets_its_rate_and_no_more_whatever_others_do():
    now = 0.0
    limiter = RateLimiter(6, lambda: now)
    for _ in range(6):
        limiter.admit("a")
    with pytest.raises(RateLimitError) as refusal:
        limiter.admit("a")
    limiter.admit("b")
    now += refusal.value.retry_after
    assert now == 10
    limiter.admit("a")
    with pytest.raises(RateLimitError):
        limiter.admit("a")
