"""What release 0.2.0 cached and stored through litellm still serves a model named by text."""

import json
import shutil

import pytest

from loopwright import Cache
from loopwright.stores import SQLiteStore
from tests.fixtures import named2

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("name", named2.VENDORS)]


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture
def fake(serve, name, monkeypatch):
    fake = serve(named2.VENDORS[name], ["It is Bergen."])
    for variable, value in named2.variables(name, fake.url).items():
        monkeypatch.setenv(variable, value)
    return fake


@pytest.mark.parametrize("mode", ["use", "replay"])
async def test_its_cache_hits(fake, name, mode, tmp_path):
    cache = Cache(shutil.copytree(named2.CACHE, tmp_path / "cache"), mode)
    result = await named2.guide(name).call("Which?", cache=cache)
    assert (result.output, fake.count) == ("It is Oslo.", 0)


async def test_its_runs_replay_and_go_on_with_their_reasoning(fake, name, tmp_path):
    number = list(named2.VENDORS).index(name)
    agent = named2.guide(name)
    named2.looked_up.clear()
    async with SQLiteStore(shutil.copy(named2.STORE, tmp_path)) as store:
        assert (await agent.resume(f"done-{number}", store=store)).output == "It is Oslo."
        assert (await agent.resume(f"stopped-{number}", store=store)).output == "It is Bergen."
    assert (fake.count, named2.looked_up) == (1, [])
    assert fake.headers[0]["user-agent"] == "loopwright"
    sent = json.dumps(fake.requests)
    assert "Fact about tides." in sent
    assert "I need tides." in sent or name == "openai/gpt-4o"  # which shows no reasoning
