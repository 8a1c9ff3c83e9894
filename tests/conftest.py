import pytest


@pytest.fixture(scope="session")
def warm_builder():
    from seamline.pipeline.build.local import LocalBuilder
    from seamline.schema.config import PipelineConfig

    with LocalBuilder(PipelineConfig()) as builder:
        yield builder


@pytest.fixture
def pipeline(warm_builder, tmp_path, request, monkeypatch):
    from tests.pipeline.harness import Pipeline

    if not request.node.get_closest_marker("gpu"):
        # A GPU would hand small partitions back, and these tests expect the same plan on every machine.
        monkeypatch.setattr("seamline.pipeline.proof.forge.find_device", lambda: None)
    return Pipeline(warm_builder, tmp_path)
