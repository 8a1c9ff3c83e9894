import pytest


@pytest.fixture(scope="session")
def warm_builder():
    from seamline.pipeline.builder import LocalBuilder
    from seamline.schema.config import PipelineConfig

    with LocalBuilder(PipelineConfig()) as builder:
        yield builder


@pytest.fixture
def pipeline(warm_builder, tmp_path):
    from tests.pipeline.harness import Pipeline

    return Pipeline(warm_builder, tmp_path)
