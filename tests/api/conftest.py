import secrets

import pytest

from tests.api.project import Project
from tests.service import running_service


@pytest.fixture(scope="session")
def api(tmp_path_factory):
    """One API without a worker, shared by tests that each have a project of their own."""
    settings = {
        "workers": 0,
        "require_auth": True,
        "cors_origins": "https://portal.example.com/",
        "webhook_hosts": "127.0.0.1",
        "max_upload_bytes": 5_000_000,
        "max_stored_bytes": 8_000_000,
        "max_json_bytes": 100_000,
        "max_queued_jobs": 8,
    }
    with running_service(tmp_path_factory.mktemp("api"), **settings) as service:
        yield service


@pytest.fixture(scope="session")
def store(api):
    with api.open_store() as opened:
        yield opened


@pytest.fixture
def new_project(api, store, tmp_path):
    made = []

    def make():
        made.append(Project(api, store, f"p{secrets.token_hex(4)}", tmp_path))
        return made[-1]

    yield make
    for project in made:
        project.close()


@pytest.fixture
def project(new_project):
    return new_project()
