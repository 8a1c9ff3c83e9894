"""Tokens that expire while a client works, against a real server and an issuer on loopback."""

import json
import os
import re
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from seamline.api.oidc import _CLOCK_SKEW_SECONDS, _applies
from seamline.api.settings import OidcProvider
from seamline.client import Client, tokens, transfer
from seamline.errors import ForbiddenError, InputError, UnauthenticatedError
from tests.api.test_oidc import GRANTS, Documents, Provider
from tests.cli.commands import finish, start
from tests.client.models import FLAGS, OPTIONS, save_gapped
from tests.client.relay import CutOnce, Relay
from tests.service import running_service, wait_until


class Issuer(Provider):
    """Also GitHub Actions' endpoint for tokens, which first answers with the statuses in `faults`."""

    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = Actions
        self.faults, self.handed_out = [], []
        self.variables = {
            "SEAMLINE_GITHUB_AUDIENCE": "seamline",
            "ACTIONS_ID_TOKEN_REQUEST_URL": f"{self.issuer}/token?api-version=2.0",
            "ACTIONS_ID_TOKEN_REQUEST_TOKEN": "the-runners-secret",
        }

    def lasting(self, seconds, **claims):
        """The issuer's clock is behind by all that the server forgives, so `seconds` is the whole life."""
        now = int(time.time()) - _CLOCK_SKEW_SECONDS
        return self.token(**{"iat": now, "exp": now + seconds} | claims)


class Actions(Documents, BaseHTTPRequestHandler):
    def do_GET(self):
        url, issuer = urlsplit(self.path), self.server
        if url.path != "/token":
            return super().do_GET()
        query = parse_qs(url.query)
        is_right = self.headers["Authorization"] == "Bearer the-runners-secret" and "api-version" in query
        status = issuer.faults.pop(0) if issuer.faults else 200 if is_right else 401
        self.send_response(status)
        self.end_headers()
        if status == 200:
            issuer.handed_out.append(issuer.lasting(5, aud=query["audience"][0]))
            self.wfile.write(json.dumps({"value": issuer.handed_out[-1]}).encode())
        return None


class Source:
    """Gives these tokens, and then the last one again."""

    def __init__(self, *given):
        self.given, self.asked = given, 0

    def __call__(self):
        self.asked += 1
        return self.given[min(self.asked, len(self.given)) - 1]


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SEAMLINE_", "ACTIONS_ID_TOKEN_")):
            monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def issuer():
    with Issuer() as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def service(issuer, tmp_path_factory):
    providers = [{"issuer": issuer.issuer, "audience": "seamline", "grants": GRANTS}]
    with running_service(tmp_path_factory.mktemp("service"), oidc_providers=providers) as service:
        yield service


@pytest.fixture
def github(issuer, monkeypatch):
    for name, value in issuer.variables.items():
        monkeypatch.setenv(name, value)
    return issuer


@pytest.fixture(scope="module")
def long_job(issuer, service, tmp_path_factory):
    """The command's job, whose log the network holds up until the token that submitted it has expired."""
    folder, held = tmp_path_factory.mktemp("job"), []

    def hold(chunk):
        if b"/events" in chunk and not held:
            held.append(issuer.handed_out[-1])
            wait_until(lambda: not is_accepted(service, held[0]), "the token to expire")
        return chunk

    with Relay(service.url, up=hold) as relay:
        job = ("optimize", save_gapped(folder / "net.onnx"), *FLAGS, "-o", folder / "out")
        result = finish(start(*job, "--server", relay.url, **issuer.variables))
    assert held, result.stderr
    with Client(service.url, key=issuer.token()) as client:
        return result, folder / "out", list(client.jobs())[-1]


def is_accepted(service, token):
    time.sleep(0.2)
    return service.http.get("/v1/me", headers={"Authorization": f"Bearer {token}"}).is_success


def revocable(service):
    """A key, and what ends it: the server treats that as it does a token's expiry."""
    with service.open_store() as store:
        key, secret = store.keys.create("vision", "submit")

    def revoke():
        with service.open_store() as store:
            store.keys.revoke(key.id)

    return secret, revoke


def test_a_job_that_outlives_tokens_of_five_seconds_ends_with_status_0_and_its_artifacts(
    issuer, service, long_job
):
    result, out, job = long_job
    assert result.returncode == 0, result.stderr
    with Client(service.url, key=issuer.token()) as client:
        sizes = {artifact.name: artifact.size for artifact in client.artifacts(job.id)}
    assert "bundle.zip" in sizes
    assert {path.name: path.stat().st_size for path in out.iterdir()} == sizes
    assert not any(token in result.stdout + result.stderr for token in issuer.handed_out)


def test_an_upload_goes_on_where_it_was_with_a_new_token(issuer, service, tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "_PART_BYTES", 100_000)
    model = save_gapped(tmp_path / "net.onnx", ballast=450_000)
    first, revoke = revocable(service)
    source = Source(first, issuer.token())

    def end_the_first(chunk):
        if b"offset=200000 " in chunk and source.asked == 1:
            revoke()
        return chunk

    with Relay(service.url, up=end_the_first) as relay, Client(relay.url, key=source) as client:
        assert client.upload_model(model).size == model.stat().st_size
    assert source.asked == 2
    assert relay.seen["up"].count(b"offset=0 ") == 1


def test_a_broken_download_resumes_with_a_new_token(issuer, service, long_job, tmp_path):
    _, out, job = long_job
    first, revoke = revocable(service)
    source, cut = Source(first, issuer.token()), CutOnce(at=b"<body")
    with (
        Relay(service.url, down=cut) as relay,
        Client(relay.url, key=source, on_retry=lambda _: revoke()) as client,
    ):
        (page,) = client.download(job.id, tmp_path, ["report.html"])
    assert page.read_bytes() == (out / "report.html").read_bytes()
    assert source.asked == 2
    assert b"Range: bytes=" in relay.seen["up"]


def test_a_stream_that_the_server_ends_with_its_token_goes_on_with_each_event_once(issuer, service, tmp_path):
    first, revoke = revocable(service)
    source, seen = Source(first, issuer.token()), []
    with Client(service.url, key=source, retry_seconds=0) as client:
        # No worker has a GPU for this backend, so the job waits.
        model = client.upload_model(save_gapped(tmp_path / "net.onnx"))
        job = client.submit(model.id, OPTIONS | {"backend": "tensorrt"})
        for event in client.events(job.id):
            if not seen:
                revoke()
                with Client(service.url, key=issuer.token()) as other:
                    other.cancel(job.id)
            seen.append(event)
        assert source.asked == 2
        assert seen[-1].state == "cancelled"
        assert seen == list(client.events(job.id))


def test_a_wait_outlasts_token_after_token(issuer, service, long_job):
    keys, ends = map(list, zip(*(revocable(service) for _ in range(3)), strict=True))
    source = Source(*keys, issuer.token())
    with Client(service.url, key=issuer.token()) as client:
        job = client.submit(long_job[2].model_id, OPTIONS | {"backend": "tensorrt"})

        def end_each_that_waits(chunk):
            if b"wait=30" in chunk:
                ends.pop(0)() if ends else client.cancel(job.id)
            return chunk

        with (
            Relay(service.url, up=end_each_that_waits) as relay,
            Client(relay.url, key=source, retry_seconds=0) as waiting,
        ):
            assert waiting.wait(job.id).state == "cancelled"
    assert source.asked == 4


def test_a_token_is_kept_for_half_its_life_whatever_this_machines_clock_says(issuer, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(tokens, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    source = Source(issuer.token(iat=0, exp=300), "opaque")
    credential = tokens.Credential(source)
    for seconds, expected in [(0, 0), (149, 0), (2, 1), (10**6, 1)]:
        now[0] += seconds
        assert credential.token() == source.given[expected]
    assert source.asked == 2


@pytest.mark.parametrize(
    ("claims", "error", "asked"),
    [({"aud": "another"}, UnauthenticatedError, 2), ({"groups": None}, ForbiddenError, 1)],
)
def test_tokens_that_the_server_never_takes_fail_at_once(issuer, service, claims, error, asked):
    source = Source(issuer.token(**claims))
    with Client(service.url, key=source) as client, pytest.raises(error):
        client.wait("job_0")
    assert source.asked == asked


@pytest.mark.parametrize(
    ("name", "value"), [("SEAMLINE_TOKEN_FILE", "{}"), ("SEAMLINE_TOKEN_COMMAND", "cat '{}'; echo noise >&2")]
)
def test_a_file_or_a_command_is_asked_again_also_after_it_gave_nothing(
    issuer, service, tmp_path, monkeypatch, name, value
):
    first, revoke = revocable(service)
    (file := tmp_path / "my token").write_text(f"{first}\n")
    monkeypatch.setenv(name, value.format(file))
    with Client(service.url, on_retry=lambda _: file.write_text(issuer.token())) as client:
        before = list(client.jobs())
        revoke()
        file.write_text("")
        assert [job.id for job in client.jobs()] == [job.id for job in before]
    assert file.read_text()


def test_an_outage_of_github_is_retried_and_then_named(github, service):
    github.faults += [503, 429]
    with Client(service.url) as client:
        assert list(client.jobs(labels={"no": "such"})) == []
    github.faults += [503]
    with (
        Client(service.url, retry_seconds=0) as client,
        pytest.raises(UnauthenticatedError, match="GitHub Actions gave no token: it answered 503"),
    ):
        client.job("job_0")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"ACTIONS_ID_TOKEN_REQUEST_URL": ""}, "id-token: write"),
        ({"ACTIONS_ID_TOKEN_REQUEST_TOKEN": "wrong"}, "it answered 401"),
        ({"SEAMLINE_GITHUB_AUDIENCE": "a&b"}, "Audience doesn't match.* from SEAMLINE_GITHUB_AUDIENCE"),
        ({"SEAMLINE_GITHUB_AUDIENCE": "", "SEAMLINE_TOKEN_FILE": "absent"}, "absent cannot be read"),
        (
            {
                "SEAMLINE_GITHUB_AUDIENCE": "",
                "SEAMLINE_TOKEN_COMMAND": "echo s3cret; echo Log in >&2; exit 4",
            },
            "status 4. Log in",
        ),
        (
            {"SEAMLINE_GITHUB_AUDIENCE": "", "SEAMLINE_TOKEN_COMMAND": "echo Token: s3cret"},
            "SEAMLINE_TOKEN_COMMAND is empty, or holds spaces",
        ),
    ],
)
def test_a_source_that_is_set_up_wrongly_says_so_at_once(github, service, monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with (
        Client(service.url, on_retry=pytest.fail) as client,
        pytest.raises(UnauthenticatedError, match=message) as caught,
    ):
        client.job("job_0")
    assert "s3cret" not in caught.value.detail


def test_two_ways_to_sign_in_are_refused_unless_the_call_chooses(github, service, monkeypatch):
    monkeypatch.setenv("SEAMLINE_API_KEY", "stale")
    with pytest.raises(InputError, match="SEAMLINE_API_KEY and SEAMLINE_GITHUB_AUDIENCE are set"):
        Client(service.url)
    with Client(service.url, key=tokens.github_actions("seamline")) as client:
        assert list(client.jobs(labels={"no": "such"})) == []


def test_the_manuals_grant_for_github_admits_only_pushes_of_its_owner():
    page = (Path(__file__).parents[2] / "docs" / "access.md").read_text()
    providers = map(OidcProvider.model_validate, json.loads(re.search("```json(.*?)```", page, re.S)[1]))
    (grant,) = next(each.grants for each in providers if "github" in each.issuer)
    push = {"repository_owner_id": "4711", "ref": "refs/heads/main", "event_name": "push"}
    assert _applies(grant, push)
    for other in (
        {"event_name": "pull_request_target"},
        {"repository_owner_id": "1"},
        {"ref": "refs/heads/x"},
    ):
        assert not _applies(grant, push | other)
