import pytest

from loopwright.stores import PostgresStore, SQLiteStore
from tests.support.journals import Steps
from tests.support.services import empty_database


def pytest_generate_tests(metafunc):
    if getattr(metafunc.module, "ON_BOTH_STORES", False) and "store" in metafunc.fixturenames:
        kinds = ["sqlite", pytest.param("postgres", marks=pytest.mark.services)]
        metafunc.parametrize("store", kinds, indirect=True)


@pytest.fixture
def store(request, empty_store_file):
    """SQLite, and also Postgres in a file that sets `ON_BOTH_STORES`."""
    is_postgres = getattr(request, "param", None) == "postgres"
    store = PostgresStore(empty_database()) if is_postgres else SQLiteStore(empty_store_file)
    with store:
        yield store


@pytest.fixture
def run(store):
    """The options that start or continue one stored run."""
    return {"store": store, "run_id": "run"}


@pytest.fixture
def steps():
    return Steps()
