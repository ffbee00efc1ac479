import pytest

from loopwright.stores import SQLiteStore
from tests.support.journals import Steps


@pytest.fixture
def store(tmp_path):
    with SQLiteStore(tmp_path / "runs.db") as store:
        yield store


@pytest.fixture
def run(store):
    """The options that start or continue one stored run."""
    return {"store": store, "run_id": "run"}


@pytest.fixture
def steps():
    return Steps()
