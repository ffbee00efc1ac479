import pytest

from tests.support.provider import ADAPTERS, Provider


@pytest.fixture
def fake():
    with Provider() as provider:
        yield provider
    assert provider.rejected == []


@pytest.fixture(params=ADAPTERS)
def adapter(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def listener(request):
    """What to pass as `on_event`: requests stream only when someone listens."""
    return (lambda event: None) if request.param else None
