import secrets

import pytest

from loopwright.stores import PostgresStore
from loopwright.temporal import Fleet
from tests.support.services import empty_database, setting


@pytest.fixture
def url():
    return empty_database()


@pytest.fixture
def store(url):
    with PostgresStore(url) as store:
        yield store


@pytest.fixture
def site(store):
    """What a fleet and its workers must agree on."""
    address = setting("TEMPORAL_ADDRESS")
    return {"store": store, "temporal": address, "task_queue": secrets.token_hex(6)}


@pytest.fixture
def fleet(site):
    return Fleet(**site)
