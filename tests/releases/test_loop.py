"""From a commit to a serving model, on a real server with a worker."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from standardwebhooks import Webhook

from seamline.store import Store
from seamline.store.sweep import sweep
from tests.api.project import npz, problem, sha256
from tests.cli.commands import seamline
from tests.jobs.receiver import SECRET, receiver
from tests.pipeline.harness import noise, parse, run_onnx
from tests.service import running_service, wait_until
from tests.store.backing import settings_from

GRAPH = """main (float[batch, 32] x) => (float[batch, 32] y) {
    a = MatMul(x, first)
    b = Relu(a)
    y = MatMul(b, second)
}"""
WEIGHTS = {"first": noise(32, 64) / 6, "second": noise(64, 32) / 8}
RETRAINED = {name: weight + noise(*weight.shape, seed=1) / 30 for name, weight in WEIGHTS.items()}
ZEROED = {name: 0 * weight for name, weight in WEIGHTS.items()}
X = {"x": noise(4, 32)}
GATED = {"gates": {"no_regression_against": "encoder@production"}}
ENCODER = "/v1/releases/encoder"
PRODUCTION = f"{ENCODER}/aliases/production"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("loop"), webhook_hosts="127.0.0.1") as running:
        yield running


def ok(response):
    assert response.is_success, response.text
    return response.json()


def compiled(http, weights, commit, **options):
    body = {
        "model_id": ok(http.post("/v1/models", content=parse(GRAPH, **weights).SerializeToString()))["id"],
        "dataset_id": ok(http.post("/v1/datasets", content=npz(**X)))["id"],
        "dims": {"batch": [1, 4, 4]},
        "min_partition_size": 1,
        "labels": {"commit": commit},
    }
    job = ok(http.post("/v1/jobs", json=body | options))
    return ok(http.get(f"/v1/jobs/{job['id']}", params={"wait": 170}))


def released(http, job):
    return ok(http.post("/v1/releases", json={"name": "encoder", "job_id": job["id"]}))


def served(http):
    model = http.get(f"{ENCODER}/production/artifacts/partitioned.onnx").content
    return run_onnx(model, X)["y"]


def test_compile_release_promote_gate_promote_roll_back_and_download(service, tmp_path):
    http = service.http
    first = compiled(http, WEIGHTS, "a1")
    assert released(http, first)["version"] == 1
    ok(http.put(PRODUCTION, json={"version": 1}, headers={"If-None-Match": "*"}))
    etag = http.get(f"{ENCODER}/production").headers["etag"]

    zeroed = compiled(http, ZEROED, "b2", **GATED)
    assert zeroed["error"]["code"] == "gate_failed"
    assert "Against 'encoder@1': the output 'y' is unlike the baseline's" in zeroed["error"]["detail"]
    refusal = http.post("/v1/releases", json={"name": "encoder", "job_id": zeroed["id"]})
    assert "is failed" in problem(refusal, 409, "conflict")

    # New weights, and the first move to FP16. The same job again reuses its result, under its own name.
    second, again = (compiled(http, RETRAINED, commit, precision="fp16", **GATED) for commit in ("c3", "d4"))
    assert (second["state"], second["baseline_release"]) == ("succeeded", "encoder@1"), second["error"]
    assert again["reused_from"] == second["id"]
    for job, commit in ((second, "c3"), (again, "d4")):
        report = ok(http.get(f"/v1/jobs/{job['id']}/report"))
        assert (report["job_id"], report["labels"]) == (job["id"], {"commit": commit})
        for name in ("summary.md", "report.html"):
            text = http.get(f"/v1/jobs/{job['id']}/artifacts/{name}").text
            assert job["id"] in text
            assert f"commit={commit}" in text
    assert [released(http, job)["version"] for job in (second, again)] == [2, 3]

    with receiver(500, 204) as (url, heard):
        ok(http.put("/v1/webhook", json={"url": url, "secret": SECRET}))
        with ThreadPoolExecutor(2) as threads:
            race = list(
                threads.map(
                    lambda v: http.put(PRODUCTION, json={"version": v}, headers={"If-Match": etag}), (2, 3)
                )
            )
        won, lost = sorted(race, key=lambda response: response.status_code)
        winner = ok(won)["version"]
        assert f"points to version {winner}" in problem(lost, 412, "precondition_failed")
        wait_until(lambda: ok(http.get(PRODUCTION))["webhook"]["state"] == "delivered", "the webhook")
        assert http.delete("/v1/webhook").status_code == 204
    refused, event = (Webhook(SECRET).verify(body, headers) for _, headers, body in heard)
    assert refused == event
    assert (event["type"], event["data"]["previous_version"]) == ("alias.moved", 1)
    np.testing.assert_allclose(served(http), run_onnx(parse(GRAPH, **RETRAINED), X)["y"], atol=0.01)

    # The alias has moved, so the result that was gated against version 1 answers no new job.
    regated = compiled(http, RETRAINED, "e5", precision="fp16", **GATED)
    assert (regated["reused_from"], regated["baseline_release"]) == (None, f"encoder@{winner}")
    (output,) = ok(http.get(f"/v1/jobs/{regated['id']}/report"))["baseline_outputs"]["accuracy"]
    assert output["snr_db"] == 200

    assert ok(http.post(f"{PRODUCTION}/rollback"))["version"] == 1
    entries = [(each["action"], each["target"]) for each in ok(http.get("/v1/audit"))["items"]]
    assert [entry for entry in entries if entry[0].startswith("alias.")] == [
        ("alias.rollback", f"encoder@production: {winner} -> 1"),
        ("alias.move", f"encoder@production: 1 -> {winner}"),
        ("alias.move", "encoder@production: none -> 1"),
    ]

    nothing_kept = {"SEAMLINE_RETENTION_DAYS": "0", "SEAMLINE_SWEEP_GRACE_SECONDS": "0"}
    with Store.open(settings_from(service.backing | nothing_kept)) as store:
        sweep(store)
        left = {job["id"] for job in ok(http.get("/v1/jobs"))["items"]}
        assert left == {first["id"], second["id"], again["id"]}
        assert http.get(f"/v1/models/{zeroed['model_id']}").status_code == 404
        versions = ok(http.get(ENCODER))["items"]
        assert [(each["version"], each["aliases"]) for each in versions] == [
            (3, []),
            (2, []),
            (1, ["production"]),
        ]
        for release in versions:
            path = f"{ENCODER}/{release['version']}"
            provenance = ok(http.get(f"{path}/provenance"))
            assert (provenance["job_id"], provenance["labels"]) == (release["job_id"], release["labels"])
            options = json.dumps(
                ok(http.get(f"{path}/report"))["options"], sort_keys=True, separators=(",", ":")
            )
            assert provenance["options_sha256"] == sha256(options.encode())
            for artifact in provenance["artifacts"]:
                assert sha256(http.get(f"{path}/artifacts/{artifact['name']}").content) == artifact["sha256"]
            for source in (provenance["model"], provenance["samples"]):
                assert sha256(store.blobs.read("default", source["sha256"])) == source["sha256"]
    newest, _, oldest = versions
    assert (oldest["figures"]["precision"], newest["figures"]["precision"]) == ("fp32", "fp16")
    assert oldest["figures"]["bundle_bytes"] > 0
    assert newest["accuracy"]["cosine"] > 0.999 > newest["baseline_accuracy"]["cosine"] > 0.9
    np.testing.assert_allclose(served(http), run_onnx(parse(GRAPH, **WEIGHTS), X)["y"], atol=1e-5)

    # The command line, on what is there.
    def command(*arguments, status=0):
        return seamline("releases", *arguments, status=status, SEAMLINE_SERVER=service.url)

    (tmp_path / "bundle-sm80.zip").write_bytes(b"of another version")
    assert command("download", "encoder@2", "-o", tmp_path).stdout == "encoder@2\n"
    names = {artifact["name"] for artifact in versions[1]["artifacts"]}
    assert {path.name for path in tmp_path.iterdir()} == {*names, "provenance.json"}
    assert command("create", "encoder", tmp_path).stdout == "encoder@4\n"
    promotion = ("promote", "encoder@4", "production", "--expect", "baseline")
    assert "points to version 4" in command(*promotion).stdout
    assert "precondition_failed" in command(*promotion, status=2).stderr
    assert command("list", "encoder").stdout.splitlines()[1].split()[:2] == ["4", "production"]
