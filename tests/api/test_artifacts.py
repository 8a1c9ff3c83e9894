import random
from datetime import UTC, datetime, timedelta

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seamline.api import links
from seamline.api.downloads import asked_span
from tests.api.project import problem, sha256

BUNDLE = random.Random(0).randbytes(2_500_000)
ETAG = f'"{sha256(BUNDLE)}"'


@pytest.fixture
def bundle_path(project):
    return f"/v1/jobs/{project.finished_job({'bundle.zip': BUNDLE})}/artifacts/bundle.zip"


def test_an_artifact_is_listed_and_sent_with_its_hash(project, bundle_path):
    listed = project.http.get(bundle_path.rpartition("/")[0]).json()
    assert listed[0] == {"name": "bundle.zip", "size": len(BUNDLE), "sha256": sha256(BUNDLE)}
    response = project.http.get(bundle_path)
    assert (response.content, response.headers["etag"]) == (BUNDLE, ETAG)
    assert project.http.head(bundle_path).headers["content-length"] == str(len(BUNDLE))
    assert project.http.get(bundle_path, headers={"If-None-Match": f'"x", W/{ETAG}'}).status_code == 304
    assert "Did you mean 'bundle.zip'?" in problem(project.http.get(bundle_path[:-1]), 404, "not_found")


def test_a_download_resumes_by_range_unless_the_file_is_another(project, bundle_path):
    response = project.http.get(bundle_path, headers={"Range": "bytes=1000-", "If-Range": ETAG})
    assert (response.status_code, response.content) == (206, BUNDLE[1000:])
    assert response.headers["content-range"] == "bytes 1000-2499999/2500000"
    assert project.http.get(bundle_path, headers={"Range": "bytes=-5"}).content == BUNDLE[-5:]
    assert project.http.get(bundle_path, headers={"Range": "bytes=5-", "If-Range": '"x"'}).content == BUNDLE
    beyond = project.http.get(bundle_path, headers={"Range": "bytes=2500000-"})
    problem(beyond, 416, "range_not_satisfiable")
    assert beyond.headers["content-range"] == "bytes */2500000"


@settings(derandomize=True, deadline=None)
@given(size=st.integers(0, 20), first=st.integers(0, 30), length=st.integers(1, 30))
def test_a_range_selects_what_a_slice_would(size, first, length):
    whole = list(range(size))
    assert list(asked_span(f"bytes={first}-{first + length - 1}", size)) == whole[first : first + length]
    assert list(asked_span(f"bytes={first}-", size)) == whole[first:]
    assert list(asked_span(f"bytes=-{length}", size)) == whole[-length:]


@pytest.mark.parametrize("header", ["", "bytes=-", "bytes=5-2", "bytes=0-1,3-4", "lines=1-2", "bytes=²-"])
def test_a_range_that_is_not_understood_means_the_whole(header):
    assert asked_span(header, 10) is None


def test_an_empty_artifact_with_an_odd_name_downloads(project):
    job_id = project.finished_job({'ä"; x=1.onnx': b""})
    response = project.http.get(f"/v1/jobs/{job_id}/artifacts/ä%22; x=1.onnx")
    assert (response.status_code, response.content) == (200, b"")
    assert response.headers["content-disposition"] == (
        "attachment; filename=\"____x_1.onnx\"; filename*=UTF-8''%C3%A4%22%3B%20x%3D1.onnx"
    )


def test_the_html_report_may_run_its_own_script_but_not_in_our_origin(project):
    job_id = project.finished_job({"report.html": b"<p>"})
    headers = project.http.get(f"/v1/jobs/{job_id}/artifacts/report.html").headers
    policy = dict(rule.partition(" ")[::2] for rule in headers["content-security-policy"].split("; "))
    assert (policy["sandbox"], policy["default-src"]) == ("allow-scripts", "'none'")
    assert policy["script-src"] == policy["style-src"] == "'unsafe-inline'"
    assert headers["content-type"].startswith("text/html")
    assert headers["x-content-type-options"] == "nosniff"


def test_the_report_comes_when_the_job_has_ended_and_fits_the_published_schema(api, project):
    claim = project.claim(project.submit())
    path = f"/v1/jobs/{claim.job.id}/report"
    assert "Wait until it has ended" in problem(project.http.get(path), 409, "conflict")
    project.finish(claim)
    validator = jsonschema_rs.validator_for(api.http.get("/v1/schemas/report").json())
    validator.validate(project.http.get(path).json())
    assert not validator.is_valid({"summary": {}})


def test_a_signed_link_gives_one_artifact_without_a_key_and_stays_out_of_the_log(api, project, bundle_path):
    link = project.client("read").post(f"{bundle_path}/link?seconds=600").json()
    assert link["url"] == api.url + link["path"]
    assert api.http.get(link["url"], headers={"Range": "bytes=0-9"}).content == BUNDLE[:10]
    token = link["path"].rpartition("/")[2]
    problem(api.http.get("/v1/jobs", headers={"Authorization": f"Bearer {token}"}), 401, "unauthenticated")
    assert token not in api.log_path.read_text()
    problem(project.http.post(f"{bundle_path}/link?seconds=3601"), 422, "invalid_input")


def test_an_expired_or_forged_link_gives_nothing(api, project):
    target, now = links.Target(project.name, project.finished_job(), "report.json"), datetime.now(UTC)
    secret, minutes = project.store.keys.signing_secret("links"), timedelta(minutes=10)

    def follow(expires_at, secret):
        return api.http.get(f"/v1/links/{links.sign(target, expires_at, secret)}")

    assert follow(now + minutes, secret).status_code == 200
    assert "expired" in problem(follow(now - minutes, secret), 403, "forbidden")
    assert "altered" in problem(follow(now + minutes, "0" * 64), 403, "forbidden")
