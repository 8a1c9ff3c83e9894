"""Models at hf:// and s3:// addresses, through the real libraries."""

import json
import os
import socket
import uuid
from pathlib import Path

import boto3
import onnx
import pytest
from huggingface_hub import constants

import seamline
from seamline import errors
from seamline.client import Client
from seamline.fetch import fetch_model, is_address
from tests.cli.commands import seamline as command
from tests.client.models import FLAGS, OPTIONS, save_gapped
from tests.fetch.origins import TOKEN, Origins
from tests.service import running_service

ROOTS = ["hf://acme/open/", "s3://models/"]


@pytest.fixture(autouse=True)
def origins(tmp_path, monkeypatch):
    with Origins() as server:
        for name in list(os.environ):
            if name.startswith(("HF_", "HUGGING", "AWS_", "SEAMLINE_")):
                monkeypatch.delenv(name)
        for name, value in server.variables(tmp_path).items():
            monkeypatch.setenv(name, value)
        # huggingface_hub read its variables when it was imported.
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"),
            "HF_TOKEN_PATH": str(tmp_path / "hf" / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        yield server


@pytest.fixture
def model_files(tmp_path):
    """The files of a model that keeps its two weights at these locations."""

    def make(first="net.data", second="weights/more #1.bin", *, seed=0, ballast=400):
        model = onnx.load(save_gapped(tmp_path / "whole.onnx", ballast=ballast, seed=seed))
        files = {}
        for tensor, location in zip(model.graph.initializer[-2:], (first, second), strict=True):
            files[location] = tensor.raw_data
            onnx.external_data_helper.set_external_data(tensor, location)
            tensor.ClearField("raw_data")
        return {"net.onnx": model.SerializeToString(), **files}

    return make


@pytest.fixture
def publish(origins):
    def put(files, folder="onnx/"):
        origins.objects = {folder + name: data for name, data in files.items()}
        return origins.push(origins.objects)

    return put


@pytest.fixture
def fetch(tmp_path):
    def files_of(address, on_file=lambda *_: None):
        folder = tmp_path / "downloads" / uuid.uuid4().hex
        assert fetch_model(address, folder, on_file).parent == folder
        paths = [path for path in folder.rglob("*") if not path.is_dir()]
        assert not any(path.is_symlink() for path in paths)
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}

    return files_of


@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize("folder", ["", "a b/ü/"])
def test_a_model_comes_with_the_weights_that_it_names_and_no_other_file(
    publish, model_files, fetch, root, folder
):
    files, told = model_files(), []
    publish(files | {"other.onnx": b"other", "weights/other.bin": b"other"}, folder)
    assert fetch(f"{root}{folder}net.onnx", lambda *step: told.append(step)) == files
    ends = [(name, size) for name, done, size in told if done == size]
    assert ends == [(name, len(data)) for name, data in files.items()]


@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize("location", ["../up.bin", "a/../../up.bin", "..\\up.bin", "{}/up.bin", "C:/up", "."])
def test_weights_outside_the_models_folder_are_neither_asked_for_nor_written(
    origins, publish, model_files, fetch, tmp_path, root, location
):
    files = model_files(location.format(tmp_path))
    publish({f"onnx/{name}": data for name, data in files.items()} | {"up.bin": b"up"}, "")
    with pytest.raises(errors.InvalidModelError, match=r"outside the model's folder|not the name of a file"):
        fetch(f"{root}onnx/net.onnx")
    assert all(path.endswith("/net.onnx") for _, path in origins.requests)
    assert not list(tmp_path.rglob("up*"))


@pytest.mark.parametrize("root", ROOTS)
def test_a_missing_weight_file_is_named(publish, model_files, fetch, root):
    files = model_files()
    del files["net.data"]
    publish(files)
    with pytest.raises(errors.InvalidModelError, match=r"weights in 'net.data'. There is no file .*onnx/net"):
        fetch(f"{root}onnx/net.onnx")


def test_a_revision_is_spelt_as_huggingface_hub_spells_it(origins, fetch):
    commit = origins.push({"net.onnx": b"old"})
    for branch in ("main", "v2", "refs/pr/3", "feature/x"):
        origins.push({"net.onnx": branch.encode()}, branch)
    revisions = {"": "main", "@v2": "v2", "@refs/pr/3": "refs/pr/3", "@feature%2Fx": "feature/x"}
    for revision, content in (revisions | {f"@{commit}": "old"}).items():
        assert fetch(f"hf://acme/open{revision}/net.onnx") == {"net.onnx": content.encode()}


def test_a_push_between_two_files_does_not_mix_them(publish, model_files, fetch):
    old, new = model_files(), model_files(seed=1)
    publish(old)
    assert fetch("hf://acme/open/onnx/net.onnx", lambda *_: publish(new)) == old
    assert fetch("hf://acme/open/onnx/net.onnx") == new != old


def test_the_cache_saves_downloads_and_never_stands_in_for_a_branch(
    origins, publish, model_files, fetch, monkeypatch
):
    commit = publish(files := model_files())
    fetch("hf://acme/open/onnx/net.onnx")
    origins.requests.clear()
    assert fetch("hf://acme/open/onnx/net.onnx") == files
    assert [method for method, _ in origins.requests] == ["HEAD"]
    origins.hub_status = 403
    with pytest.raises(errors.ForbiddenError, match="answered 403"):
        fetch("hf://acme/open/onnx/net.onnx")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch(f"hf://acme/open@{commit}/onnx/net.onnx") == files
    for address in ("hf://acme/open/onnx/net.onnx", f"hf://acme/open@{commit}/uncached.onnx"):
        with pytest.raises(errors.UnreachableError, match="HF_HUB_OFFLINE is set"):
            fetch(address)


@pytest.mark.parametrize("repository", ["gated", "private"])
def test_the_callers_token_opens_a_closed_repository(publish, model_files, fetch, monkeypatch, repository):
    publish(files := model_files())
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert fetch(f"hf://acme/{repository}/onnx/net.onnx") == files


NO_KEYS = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}


@pytest.mark.parametrize(
    ("address", "variables", "code", "message"),
    [
        ("hf://acme/open/onnx/nett.onnx", {}, "invalid_model", "no file onnx/nett.*mean 'onnx/net.onnx'"),
        ("hf://acme/open", {}, "invalid_model", "names no file.*onnx/net.onnx"),
        ("hf://acme/open/onnx/..", {}, "invalid_model", "not the name of a file"),
        ("hf://acme/open/../onnx/net.onnx", {}, "invalid_model", "not the name of a file"),
        ("hf://acme", {}, "invalid_model", "Write it like hf://OWNER/REPO"),
        ("hf://buckets/acme/open/net.onnx", {}, "invalid_model", "is a bucket"),
        ("hf://acme/open@v9/onnx/net.onnx", {}, "invalid_model", "no branch, tag or commit 'v9'"),
        ("hf://acme/private/onnx/net.onnx", {}, "invalid_model", "If it is private, set HF_TOKEN"),
        ("hf://acme/gated/onnx/net.onnx", {}, "forbidden", "is gated. Ask for access.*HF_TOKEN"),
        (f"hf://acme/gated@{'0' * 40}/onnx/net.onnx", {}, "forbidden", "is gated"),
        ("hf://acme/open/onnx/net.onnx", {"HF_TOKEN": "hf_s3cret"}, "unauthenticated", "Invalid credentials"),
        ("s3://models/onnx/nett.onnx", {}, "invalid_model", "no file s3://models/onnx/nett.onnx"),
        ("s3://models/onnx/", {}, "invalid_model", "names no file"),
        ("s3://modells/net.onnx", {}, "invalid_model", "no such bucket"),
        ("s3://mod els/net.onnx", {}, "invalid_input", "Invalid bucket name"),
        ("s3://theirs/net.onnx", {}, "forbidden", "needs s3:GetObject"),
        ("s3://models/onnx/net.onnx", NO_KEYS, "unauthenticated", "No AWS credentials were found"),
        ("s3://models/net.onnx", {"AWS_SECRET_ACCESS_KEY": None}, "unauthenticated", "AWS_SECRET_ACCESS_KEY"),
        ("s3://models/net.onnx", {"AWS_ACCESS_KEY_ID": "other"}, "unauthenticated", "InvalidAccessKeyId"),
        ("s3://models/net.onnx", {"AWS_PROFILE": "absent"}, "invalid_input", "profile .absent."),
        ("s3://models/net.onnx", {"AWS_ENDPOINT_URL": "no url"}, "invalid_input", "Invalid endpoint"),
        ("https://127.0.0.1/net.onnx?s3cret", {}, "invalid_model", "not from https://. Download it first"),
    ],
)
def test_a_refusal_names_its_cause(publish, fetch, monkeypatch, address, variables, code, message):
    publish({"net.onnx": b"model"})
    for name, value in variables.items():
        monkeypatch.delenv(name) if value is None else monkeypatch.setenv(name, value)
    with pytest.raises(errors.SeamlineError, match=message) as caught:
        fetch(address)
    assert caught.value.code == code
    assert "s3cret" not in caught.value.detail


def test_an_s3_that_does_not_answer_is_unreachable(fetch, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{closed.getsockname()[1]}")
        with pytest.raises(errors.UnreachableError, match="S3 could not be reached"):
            fetch("s3://models/net.onnx")


@pytest.mark.skipif("TEST_S3_ENDPOINT" not in os.environ, reason="needs .ci/with-servers")
def test_a_real_s3_gives_a_large_weight_file_in_parts(model_files, fetch, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", os.environ["TEST_S3_ENDPOINT"])
    for name in NO_KEYS:
        monkeypatch.setenv(name, os.environ[name.replace("AWS_", "TEST_S3_")])
    files, bucket, folder = model_files(ballast=9_000_000), os.environ["TEST_S3_BUCKET"], uuid.uuid4().hex
    s3 = boto3.Session().client("s3")
    for name, data in files.items():
        s3.put_object(Bucket=bucket, Key=f"{folder}/{name}", Body=data)
    assert fetch(f"s3://{bucket}/{folder}/net.onnx") == files
    with pytest.raises(errors.InvalidModelError, match="There is no file"):
        fetch(f"s3://{bucket}/{folder}/absent.onnx")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(errors.UnauthenticatedError, match="SignatureDoesNotMatch"):
        fetch(f"s3://{bucket}/{folder}/net.onnx")


def test_only_a_string_with_a_scheme_is_an_address():
    assert all(map(is_address, ["hf://a/b/c", "S3://a/b"]))
    assert not any(map(is_address, ["hf:/a", "./s3://a/b", "C://models/a.onnx", Path("s3://a/b"), None]))


def test_the_command_takes_an_address_and_leaves_only_reports(publish, model_files, tmp_path):
    publish(model_files())
    result = command("plan", "hf://acme/open/onnx/net.onnx", *FLAGS, "--json", "-o", tmp_path / "out")
    assert json.loads(result.stdout)["model_name"] == "net.onnx"
    assert "Downloading net.data, 100% of" in result.stderr
    assert result.stderr.count("The Hub has news.") == 1
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names == {"report.json", "report.html", "junit.xml", "summary.md"}


def test_a_server_gets_the_files_and_not_the_address(publish, model_files, tmp_path):
    publish(files := model_files())
    for name, data in files.items():
        (tmp_path / "copy" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "copy" / name).write_bytes(data)
    with running_service(tmp_path / "service", workers=0) as service, Client(service.url) as client:
        with pytest.raises(errors.JobCancelledError):
            client.optimize(
                "s3://models/onnx/net.onnx",
                tmp_path / "out",
                OPTIONS,
                on_submit=lambda job: client.cancel(job.id),
            )
        (job,) = client.jobs()
        for model in ("hf://acme/open/onnx/net.onnx", tmp_path / "copy" / "net.onnx"):
            assert client.upload_model(model).id == job.model_id
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["junit.xml", "summary.md"]


def test_a_download_that_fails_leaves_a_failing_verdict_and_nothing_else(publish, model_files, tmp_path):
    publish({"net.onnx": model_files()["net.onnx"]})
    with pytest.raises(errors.InvalidModelError, match="There is no file s3://"):
        seamline.optimize("s3://models/onnx/net.onnx", tmp_path / "out")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["junit.xml", "summary.md"]
