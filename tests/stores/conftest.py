import pytest

from loopwright.stores import open_store
from tests.support.services import empty_database


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.services)])
def location(request, tmp_path):
    return str(tmp_path / "runs.db") if request.param == "sqlite" else empty_database()


@pytest.fixture
def store(location):
    with open_store(location) as store:
        yield store
