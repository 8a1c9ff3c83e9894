"""The client and the runtime, with only the packages that they declare."""

import os
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from tests.client.models import FLAGS, save_with_external_data
from tests.fetch.origins import Origins
from tests.runtime.bundles import cut_at_nonzero
from tests.service import running_service

ROOT = Path(__file__).parents[1]


def declared(folder, key="dependencies"):
    return tomllib.loads((folder / "pyproject.toml").read_text())["project"][key]


def environment(name, folder, extras=(), variables=None):
    """Its real wheel, beside links to the files of its dependencies."""
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT / "packages" / name, check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    pending = declared(ROOT / "packages" / name)
    for extra in extras:
        pending += declared(ROOT / "packages" / name, "optional-dependencies")[extra]
    while pending:
        requirement = Requirement(pending.pop())
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            found = metadata.distribution(requirement.name)
            pending += found.requires or ()
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (folder / top).exists():
                    (folder / top).symlink_to(found.locate_file(top))
    ours = ("SEAMLINE_", "HF_", "HUGGING", "AWS_")
    variables = {key: value for key, value in os.environ.items() if not key.startswith(ours)} | (
        variables or {}
    )

    def python(*arguments, status=0):
        command = [sys.executable, "-S", *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    return python


@pytest.mark.parametrize("name", ["client", "runtime"])
def test_each_dependency_is_declared_as_in_the_full_distribution(name):
    assert set(declared(ROOT / "packages" / name)) < set(declared(ROOT))


def test_the_client_has_the_extras_of_the_full_distribution():
    key = "optional-dependencies"
    assert declared(ROOT / "packages" / "client", key) == declared(ROOT, key)


def test_the_client_fetches_with_one_extra_and_names_the_one_that_it_lacks(tmp_path):
    upload = "from seamline.client import Client; import sys; Client(sys.argv[1]).upload_model(sys.argv[2])"
    with Origins() as origins:
        origins.push({"net.onnx": b""})
        python = environment("client", tmp_path / "client", ["hf"], origins.variables(tmp_path))
        assert "net.onnx is empty" in python("-c", upload, origins.url, "hf://acme/open/net.onnx", status=1)
        said = python("-c", upload, origins.url, "s3://models/net.onnx", status=1)
    assert "NotInstalledError: A model at s3:// needs boto3" in said


def test_the_client_sends_a_model_with_external_data_and_says_what_it_cannot_do(tmp_path):
    python = environment("client", tmp_path / "client")
    job = ("-m", "seamline", "plan", save_with_external_data(tmp_path / "model" / "net.onnx"), *FLAGS)
    with running_service(tmp_path) as service:
        said = python(*job, "--server", service.url, "--max-engines", "1", status=1)
    assert "error (gate_failed)" in said
    assert python("-m", "seamline", "--version") == f"seamline-client {metadata.version('seamline')}\n"
    assert "does not come with seamline-client" in python(*job, status=2)
    assert "NotInstalledError" in python("-c", "from seamline.runtime import load", status=1)


def test_the_runtime_runs_a_bundle_and_says_what_it_cannot_do(tmp_path):
    python = environment("runtime", tmp_path / "runtime")
    np.savez(tmp_path / "in.npz", x=np.float32([-1, 2, 3]))
    files = (cut_at_nonzero(tmp_path).path, "--inputs", tmp_path / "in.npz")
    python("-m", "seamline", "run", *files, "--device", "cpu", "-o", tmp_path / "out.npz")
    assert np.load(tmp_path / "out.npz")["y"].tolist() == [[2, 4]]
    assert "error (not_installed)" in python("-m", "seamline", "serve", status=2)
