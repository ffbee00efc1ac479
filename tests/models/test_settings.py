"""A setting reaches the provider, or an error names it. None is left out."""

import pytest

from loopwright import LLMAgent, ModelError
from tests.support import wire
from tests.support.provider import Fault

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def verify(claim: str) -> str:
    return "Checked."


@pytest.mark.parametrize(
    ("name", "value", "said"),
    [
        ("temperature", 0, "Unsupported parameter: 'temperature' is not supported."),
        ("seed", 1, "Unrecognized request argument supplied: seed"),
        ("parallel_tool_calls", False, "Unsupported parameter: 'parallel_tool_calls'."),
        ("presence_penalty", 1, "Argument not supported on this model: presencePenalty"),
        ("tool_choice", "required", 'Supported tool_choice values are "auto" and "none".'),
    ],
)
async def test_a_setting_that_the_server_refuses_is_named(fake, name, value, said):
    fake.script = lambda body: Fault(400, said) if name in body else "Unchecked."
    agent = LLMAgent(model=fake.model(), tools=[verify], settings={name: value})
    with pytest.raises(ModelError, match=f"does not take the setting '{name}'") as caught:
        await agent.call("Hi")
    assert (fake.count, caught.value.status) == (1, 400)
    assert said in str(caught.value)


@asyncio_only
@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("anthropic/claude-sonnet-5-5", {"temperature": 0}),
        ("anthropic/claude-sonnet-5-5", {"tool_choice": "required"}),
        ("ollama_chat/qwen3", {"tool_choice": "required"}),
    ],
)
async def test_a_setting_that_a_model_is_known_to_lack_goes_to_the_next(fake, name, setting):
    lacking = fake.model("anthropic", name)
    with pytest.raises(ModelError, match=f"does not take the setting '{min(setting)}'"):
        await LLMAgent(model=lacking, tools=[verify], settings=setting).call("Hi")
    await LLMAgent(model=[lacking, fake.model()], tools=[verify], settings=setting).call("Hi")
    assert fake.count == 1 and fake.requests[0].items() >= setting.items()


@pytest.mark.parametrize("setting", [{"stop": ["x"]}, {"logprobs": True}, {"seed": 1}])
async def test_a_setting_that_the_responses_api_lacks_is_refused_before_it_is_sent(fake, setting):
    agent = LLMAgent(model=fake.model(name="gpt-5.6"), tools=[verify], settings=setting)
    with pytest.raises(ModelError, match=f"does not take the setting '{min(setting)}'"):
        await agent.call("Hi")
    assert fake.count == 0


async def test_a_place_for_a_web_search_has_the_shape_of_the_responses_api(fake, monkeypatch):
    monkeypatch.setattr("tests.support.provider_responses.check", lambda asked: None)
    place = {"type": "approximate", "approximate": {"city": "Oslo"}}
    settings = {"web_search_options": {"user_location": place}}
    await LLMAgent(model=fake.model(api="responses"), settings=settings).call("Hi")
    assert fake.requests[0]["tools"][0]["user_location"] == {"type": "approximate", "city": "Oslo"}


async def test_our_own_request_for_a_streams_usage_is_withdrawn(fake):
    refusal = Fault(400, "Unknown field: stream_options")
    fake.script = lambda body: refusal if "stream_options" in body else "Yes."
    events = []
    await LLMAgent(model=fake.model()).call("Hi", on_event=events.append)
    assert wire.shown(events) == "Yes."
