"""A service on loopback that has no keys."""

import pytest

from seamline.api.access import Access
from seamline.api.settings import ApiSettings
from seamline.errors import InputError
from seamline.store import Store
from tests.api.project import Project, problem
from tests.service import running_service


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    settings = {"workers": 0, "allowed_hosts": "Devbox", "cors_origins": "http://localhost:3000"}
    with running_service(tmp_path_factory.mktemp("open"), **settings) as running:
        yield running


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Host": "localhost:8000"},
        {"Host": "[::1]:8000", "Origin": "http://[::1]:8000"},
        {"Host": "devbox:8000"},
        {"Origin": "http://localhost:3000"},
    ],
)
def test_local_programs_and_its_own_pages_need_no_key(service, headers):
    assert service.http.get("/v1/me", headers=headers).json()["role"] == "admin"


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "evil.test"},
        {"Host": "evil.test", "Origin": "http://evil.test"},
        {"Host": "127.0.0.1.evil.test"},
        {"Host": "evil.test@127.0.0.1"},
        {"Host": "[::1"},
        {"Origin": "https://evil.test"},
        {"Origin": "http://localhost:3001"},
        {"Origin": "null"},
    ],
)
def test_other_pages_cannot_drive_it(service, headers):
    problem(service.http.post("/v1/jobs", json={}, headers=headers), 403, "forbidden")
    problem(service.http.get("/v1/jobs", headers=headers), 403, "forbidden")


def test_a_port_that_is_taken_is_a_usage_error(service):
    result = service.command("serve", "--port", service.url.rpartition(":")[2])
    assert result.returncode == 2
    assert "--port" in result.stderr


def test_the_first_key_locks_it_and_revoking_the_last_does_not_open_it(tmp_path):
    with running_service(tmp_path, workers=0) as service, service.open_store() as store:
        key = service.make_key()
        with service.client(key) as client:
            assert client.get("/v1/jobs", headers={"Host": "proxied.example.com"}).status_code == 200
        problem(service.http.get("/v1/jobs"), 401, "unauthenticated")
        store.keys.revoke(key)
        assert Access(ApiSettings(), store.keys).locked


def test_the_api_alone_fails_a_job_that_no_worker_comes_for(tmp_path):
    settings = {"workers": 0, "no_worker_seconds": 0.1, "worker_timeout_seconds": 1}
    with running_service(tmp_path, **settings) as service, service.open_store() as store:
        project = Project(service, store, "vision", tmp_path)
        job = project.http.get(f"/v1/jobs/{project.submit()}?wait=120").json()
        project.close()
        assert (job["state"], job["error"]["code"]) == ("failed", "no_worker")
        assert service.stop() == 0


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "build.example.com"])
def test_off_loopback_it_refuses_to_start_without_authentication(tmp_path, host):
    settings = ApiSettings(host=host, data_dir=tmp_path)
    with Store.open(settings) as store:
        with pytest.raises(InputError, match="seamline keys create"):
            Access(settings, store.keys)
        assert Access(ApiSettings(host=host, require_auth=True), store.keys).locked
        store.keys.create("vision", "read")
        assert Access(settings, store.keys).locked
