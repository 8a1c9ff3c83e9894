import contextlib
import uuid

import pytest

from seamline.collector import starting_up


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with starting_up():
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def cache_homes(tmp_path_factory):
    """Keeps fixtures of every scope, and the commands that tests start, out of the user's cache."""
    homes = tmp_path_factory.mktemp("caches")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(homes / "fixtures"))
        patch.delenv("SEAMLINE_CACHE_DIR", raising=False)
        patch.delenv("SEAMLINE_MAX_CACHE_BYTES", raising=False)
        yield homes


@pytest.fixture(autouse=True)
def cache_folder(cache_homes, monkeypatch):
    """Each test has an empty cache of its own."""
    home = cache_homes / uuid.uuid4().hex
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    return home / "seamline"


@pytest.fixture(scope="session")
def warm_builder():
    from seamline.pipeline.build.local import LocalBuilder
    from seamline.schema.config import PipelineConfig

    with LocalBuilder(PipelineConfig()) as builder:
        yield builder


@pytest.fixture(scope="session")
def warm_runner():
    from seamline.pipeline.entry.process import Runner
    from seamline.schema.config import PipelineConfig

    with Runner(PipelineConfig()) as runner:
        yield runner


@pytest.fixture
def one_job_process(warm_runner, monkeypatch):
    """`seamline.optimize` and `seamline.plan` give each job to the same child, rather than start one."""
    monkeypatch.setattr("seamline.local.library.Runner", lambda _: contextlib.nullcontext(warm_runner))


@pytest.fixture
def pipeline(warm_builder, tmp_path, request, monkeypatch):
    from tests.pipeline.harness import Pipeline

    if not request.node.get_closest_marker("gpu"):
        # A GPU would hand small partitions back, and these tests expect the same plan on every machine.
        monkeypatch.setattr("seamline.pipeline.job.find_device", lambda: None)
    return Pipeline(warm_builder, tmp_path)
