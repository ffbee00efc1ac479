"""A model that is named by text does what it did through litellm, without litellm."""

import json

import pytest
from pydantic import BaseModel

from loopwright import Budget, ConfigError, LLMAgent, ModelError
from loopwright.models import AuthenticationError, LiteLLMModel, litellm_setup
from loopwright.models.named import DESTINATIONS, model_named
from tests.support import wire
from tests.support.provider import KEY, Say
from tests.support.provider_routes import NAMED_FOR_OURS

pytestmark = pytest.mark.anyio
WAYS = {way.name: way for way in NAMED_FOR_OURS}


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


class City(BaseModel):
    name: str


def look_up(topic: str) -> str:
    """Find a fact."""
    return f"Fact about {topic}."


def is_ours(fake):
    return fake.headers[-1]["user-agent"] == "loopwright"


def test_every_service_is_tried():
    assert {name.partition("/")[0] for name in WAYS} >= DESTINATIONS.keys()


@pytest.mark.parametrize("way", NAMED_FOR_OURS, ids=str)
async def test_the_request_and_the_result_are_those_of_litellm(serve, way):
    fake = serve(way.vendor, lambda body: Say('{"name": "Oslo"}', usage=(2_000, 50, 1_024)))
    name = way.point_at(fake)
    settings = {"max_tokens": 500}
    if "responses" not in name:
        settings |= {"temperature": 0.5, "top_p": 0.5}
    results, windows = [], []
    for model in LiteLLMModel(name), model_named(name):
        agent = LLMAgent(
            model=model, system_prompt="Be brief.", output_type=City, settings=settings
        )
        results.append(await agent.call("Which city?"))
        windows.append(model.context_window)
    assert is_ours(fake)
    assert results[0].output == results[1].output == City(name="Oslo")
    assert results[0].usage == results[1].usage
    assert windows[0] == windows[1]
    assert fake.paths[0] == fake.paths[1]
    for header in "authorization", "api-key":
        assert (KEY in fake.headers[0].get(header, "")) >= (KEY in fake.headers[1].get(header, ""))
    assert KEY in str(fake.headers[1])
    theirs, ours = fake.requests
    if "responses" not in name:
        unimportant = {"stream", "usage", "extra_body"}
        assert ours == {key: value for key, value in theirs.items() if key not in unimportant}


@pytest.mark.parametrize("prefix", sorted(DESTINATIONS.keys() - {"openai", "azure", "openrouter"}))
def test_the_default_address_and_the_keys_variables_are_litellms(serve, monkeypatch, prefix):
    service, litellm = DESTINATIONS[prefix], litellm_setup.load()
    for variable in service.key_variables or [f"{prefix.upper()}_API_KEY"]:
        with monkeypatch.context() as patch:
            patch.setenv(variable, KEY)
            assert litellm.get_llm_provider(f"{prefix}/m")[2:] == (KEY, service.url)


async def test_settings_get_the_providers_own_names(serve):
    fake = serve("mistral", ["Hi."])
    name = WAYS["mistral/magistral-medium-latest"].point_at(fake)
    await LLMAgent(model=name, settings={"seed": 7, "max_completion_tokens": 9}).call("Hi")
    assert (fake.requests[0]["random_seed"], fake.requests[0]["max_tokens"]) == (7, 9)
    assert is_ours(fake)


async def test_an_option_of_litellms_own_still_works_and_is_not_sent(serve):
    fake = serve("openai", ["Hi."])
    name = WAYS["openai/gpt-4o"].point_at(fake)
    result = await LLMAgent(model=name, settings={"api_key": "another-key"}).call("Hi")
    assert fake.headers[0]["authorization"] == "Bearer another-key"
    assert "another-key" not in json.dumps(fake.requests) and result.usage.cost > 0


async def test_claude_behind_openrouter_gets_cache_markers(serve):
    fake = serve("openrouter", [Say(calls=[("look_up", {"topic": "tides"})]), "Oslo."])
    name = WAYS["openrouter/anthropic/claude-fable-5.2"].point_at(fake)
    await LLMAgent(model=name, system_prompt="Be brief.", tools=[look_up]).call("Which city?")
    marked = [each for each in fake.requests[1]["messages"] if "cache_control" in str(each)]
    assert [each["role"] for each in marked] == ["system", "user", "tool"]
    assert all("cache_control" in each["content"][-1] for each in marked)


async def test_an_azure_deployment_is_priced_by_the_model_that_answered(serve, monkeypatch):
    fake = serve("azure", [wire.body(wire.completion({"content": "Hi."}, model="gpt-4o"))])
    WAYS["azure/gpt-4o"].point_at(fake)
    monkeypatch.setenv("AZURE_API_VERSION", "2024-10-21")
    result = await LLMAgent(model="azure/support-desk").call("Hi")
    assert fake.paths == [
        "/openai/deployments/support-desk/chat/completions?api-version=2024-10-21"
    ]
    assert result.usage.cost == pytest.approx(10 * 2.5e-6 + 5 * 10e-6)


async def test_azure_with_a_token_in_the_place_of_a_key_goes_through_litellm(serve, monkeypatch):
    fake = serve("azure", ["Hi."])
    WAYS["azure/gpt-4o"].point_at(fake)
    monkeypatch.delenv("AZURE_API_KEY")
    monkeypatch.setenv("AZURE_OPENAI_AD_TOKEN", "a-token")
    await LLMAgent(model="azure/gpt-4o").call("Hi")
    assert fake.headers[0]["authorization"] == "Bearer a-token"


async def test_a_budget_in_dollars_knows_the_price(serve):
    fake = serve("openai", ["Hi."])
    agent = LLMAgent(model=WAYS["openai/gpt-4o"].point_at(fake))
    assert (await agent.call("Hi", budget=Budget(usd=1))).usage.cost == pytest.approx(75e-6)


async def test_a_missing_key_or_address_names_its_variable(serve, monkeypatch):
    with pytest.raises(AuthenticationError, match="Set GROQ_API_KEY"):
        await LLMAgent(model="groq/openai/gpt-oss-120b").call("Hi")
    with pytest.raises(ModelError, match="Set HOSTED_VLLM_API_BASE"):
        await LLMAgent(model="hosted_vllm/house-model").call("Hi")
    monkeypatch.setenv("HOSTED_VLLM_API_BASE", "localhost:8000")
    with pytest.raises(ConfigError, match="HOSTED_VLLM_API_BASE must start with http"):
        await LLMAgent(model="hosted_vllm/house-model").call("Hi")


@pytest.mark.parametrize(("host", "path"), [("openai", "responses"), (None, "chat/completions")])
async def test_tools_get_the_responses_api_at_openai_but_not_at_a_gateway(
    serve, monkeypatch, host, path
):
    monkeypatch.setattr("loopwright.models.profiles.provider_at", lambda url: host)
    fake = serve(host, [Say(calls=[("look_up", {"topic": "tides"})]), "Oslo."])
    WAYS["openai/gpt-4o"].point_at(fake)
    result = await LLMAgent(model="openai/gpt-5.6", tools=[look_up]).call("Which city?")
    assert result.output == "Oslo." and fake.paths == [f"/v1/{path}"] * 2
