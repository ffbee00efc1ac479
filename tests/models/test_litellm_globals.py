"""What an application sets on litellm changes none of our results, and stays as it was set."""

import anyio
import pytest

from loopwright import LLMAgent, ModelError
from loopwright.models import litellm_setup
from tests.support.provider import Fault

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture
def litellm():
    return litellm_setup.load()


async def test_its_cache_makes_no_samples_equal(fake, litellm, monkeypatch):
    for name in "input_callback", "success_callback", "_async_success_callback":
        monkeypatch.setattr(litellm, name, [])  # where a cache registers itself
    monkeypatch.setattr(litellm, "cache", cache := litellm.Cache(type="local"))
    fake.script = ["One", "Two"]
    agent = LLMAgent(model=fake.model("anthropic"))
    first = await agent.call("A poem")
    await anyio.sleep(0.1)  # litellm writes to its cache after the reply
    assert (first.output, (await agent.call("A poem")).output) == ("One", "Two")
    assert litellm.cache is cache and not cache.cache.cache_dict


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model_fallbacks", ["anthropic/claude-haiku-4-5"]),
        ("model_alias_map", {"anthropic/claude-sonnet-4-5": "anthropic/claude-haiku-4-5"}),
        ("num_retries", 2),
    ],
)
async def test_only_the_named_model_is_asked_and_once(fake, litellm, monkeypatch, name, value):
    monkeypatch.setattr(litellm, name, value)
    fake.script = lambda body: Fault(500)
    with pytest.raises(ModelError):
        await LLMAgent(model=fake.model("anthropic", attempts=1)).call("Hi")
    assert [body["model"] for body in fake.requests] == ["claude-sonnet-4-5"]
    assert getattr(litellm, name) == value


async def test_it_drops_no_setting(fake, litellm, monkeypatch):
    monkeypatch.setattr(litellm, "drop_params", True)
    with pytest.raises(ModelError, match="seed"):
        await LLMAgent(model=fake.model("anthropic"), settings={"seed": 1}).call("Hi")
