import pytest

from loopwright.serve import agui_app
from loopwright.stores import SQLiteStore
from tests.support.serving import identify


@pytest.fixture
def store(empty_store_file):
    with SQLiteStore(empty_store_file) as opened:
        yield opened


@pytest.fixture
def app(store):
    usual = {"store": store, "identify": identify, "may_answer": lambda question: True}
    return lambda flow, **options: agui_app(flow, **usual | options)
