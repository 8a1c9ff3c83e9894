import pytest

from tests.jobs.cluster import Pace
from tests.store.fixtures import backing, open_store, store

__all__ = ["backing", "open_store", "store"]


@pytest.fixture
def pace(tmp_path):
    return Pace(tmp_path / "pace")
