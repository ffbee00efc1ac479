"""What goes to a provider, and what comes back."""

import json
from dataclasses import dataclass

import pytest

from loopwright import ConfigError, Image, LLMAgent, Memory, Message, ToolCall
from loopwright.models import Request, ToolSpec
from loopwright.models.profiles import provider_at
from tests.support import provider_gemini
from tests.support.provider import KEY, Fault, Say
from tests.support.provider_anthropic import signed

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]

PICTURE = Image.from_bytes(b"\x89PNG\r\n\x1a\n" + bytes(20))
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
ADD = ToolSpec("add", "Add.", {"type": "object", "properties": {}})


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@dataclass
class City:
    name: str


async def ignore(text):
    pass


async def test_the_prompt_settings_and_key_reach_the_provider(fake, adapter):
    model = fake.model(adapter, settings={"temperature": 0.5, "max_tokens": 7})
    agent = LLMAgent(model=model, system_prompt="Be brief.", settings={"max_tokens": 50})
    assert (await agent.call("Grüße")).output == "Hello there."
    [body], [headers] = fake.requests, fake.headers
    assert (body["temperature"], body["max_tokens"]) == (0.5, 50)
    assert "Be brief." in str(body) and "Grüße" in str(body["messages"][-1])
    assert KEY in (headers.get("x-api-key") or headers["authorization"])
    assert not body.get("stream")


async def test_extra_headers_and_body_are_not_sent_as_fields(fake):
    settings = {"extra_headers": {"x-team": "blue"}, "extra_body": {"top_k": 3}}
    await LLMAgent(model=fake.model(), settings=settings).call("Hi")
    assert fake.headers[0]["x-team"] == "blue"
    assert fake.requests[0].keys() == {"model", "messages", "top_k"}


async def test_settings_cannot_replace_a_part_of_the_request(fake, adapter):
    with pytest.raises(ConfigError, match="Remove 'stream'"):
        fake.model(adapter, settings={"stream": True})
    with pytest.raises(ConfigError, match="Remove 'messages'"):
        await fake.model(adapter).complete(Request([Message.user("Hi")], settings={"messages": []}))
    assert fake.count == 0


async def test_pictures_from_the_user_and_from_tools_are_sent(fake, adapter):
    calls = (ToolCall("add", id="a"), ToolCall("add", id="b"))
    messages = [
        Message.user("Look.", images=[PICTURE]),
        Message("assistant", tool_calls=calls),
        Message("tool", "shot", (PICTURE,), call_id="a"),
        Message("tool", "it broke", call_id="b", is_error=True),
        Message.notice("Hurry."),
    ]
    await fake.model(adapter).complete(Request(messages, tools=[ADD]))
    sent = json.dumps(fake.requests[0]["messages"])
    assert sent.count(PICTURE.url.partition(",")[2]) == 2
    assert "Error: it broke" in sent and "<notice>Hurry.</notice>" in sent


async def test_a_history_with_tools_can_be_sent_without_them(fake, adapter):
    messages = [
        Message.user("Add."),
        Message("assistant", tool_calls=(ToolCall("add", id="a"),)),
        Message("tool", "", call_id="a"),
        Message("assistant"),
        Message.user("Sum it up."),
    ]
    reply = await fake.model(adapter).complete(Request(messages, settings={"tool_choice": "none"}))
    assert reply.message.text == "Hello there."


async def test_a_streamed_reply_equals_a_whole_one(fake, adapter):
    calls = [("add", {"a": 1, "b": "é"}), ("now", "")]
    fake.script = lambda body: Say("Let me see.", calls, thinking="Hm, sums.", usage=(100, 5, 20))
    model = fake.model(adapter)
    whole, streamed = [
        await model.complete(Request([Message.user("Hi")], tools=[ADD], on_text=on_text))
        for on_text in (None, ignore)
    ]
    for reply in whole, streamed:
        got = [(call.name, call.args, call.malformed) for call in reply.message.tool_calls]
        assert got == [("add", {"a": 1, "b": "é"}, None), ("now", {}, None)]
        assert reply.message.text == "Let me see."
    assert streamed.usage == whole.usage
    assert streamed.message.provider_data == json.loads(json.dumps(whole.message.provider_data))
    assert "Hm, sums." in str(whole.message.provider_data)


@pytest.mark.parametrize("arguments", ['{"a": 1', "[1]", '{"a": NaN}'])
async def test_broken_arguments_are_marked_and_never_sent_back(fake, adapter, arguments):
    fake.script = [Say(calls=[("add", arguments)]), "Sorry."]
    result = await LLMAgent(model=fake.model(adapter), tools=[add]).call("Add.", on_event=ignore)
    [call] = result.state.messages[1].tool_calls
    assert (call.args, call.malformed, result.output) == ({}, arguments, "Sorry.")


async def test_missing_and_repeated_call_ids_are_replaced(fake):
    calls = [
        {"id": id, "function": {"name": "add", "arguments": {"a": 1}}} for id in ("x", "x", None)
    ]
    fake.script = [Fault(200, raw=json.dumps({"choices": [{"message": {"tool_calls": calls}}]}))]
    reply = await fake.model().complete(Request([Message.user("Hi")]))
    assert len({call.id for call in reply.message.tool_calls} - {""}) == 3
    assert [call.args for call in reply.message.tool_calls] == [{"a": 1}] * 3


async def test_reasoning_goes_back_unchanged_also_from_stored_memory(fake, adapter, listener):
    fake.script = [Say(calls=[("add", {"a": 1, "b": 2})], thinking="One and two."), "3", "Yes."]
    model = fake.model(adapter, settings=THINKING if adapter == "anthropic" else {})
    agent, memory = LLMAgent(name="sums", model=model, tools=[add]), Memory()
    await agent.call("1 + 2?", memory=memory, on_event=listener)
    await agent.call("Sure?", memory=Memory.from_json(memory.to_json()))
    for body in fake.requests[1], fake.requests[2]:
        said = body["messages"][1]
        if adapter == "anthropic":
            assert said["content"][:2] == signed("One and two.")
        else:
            assert said["reasoning_content"] == "One and two."


@pytest.mark.parametrize("other", ["openai", "litellm-openai"])
async def test_reasoning_is_not_sent_to_another_provider(fake, other):
    fake.script = [Say("3", thinking="One and two."), Fault(401), "Yes."]
    models = [fake.model("anthropic", settings=THINKING), fake.model(other)]
    agent = LLMAgent(model=models, memory=Memory())
    await agent.call("1 + 2?")
    assert (await agent.call("Sure?")).output == "Yes."
    assert "One and two." in str(fake.requests[1])
    assert fake.requests[2]["messages"][1] == {"role": "assistant", "content": "3"}


async def test_geminis_signature_goes_back_to_gemini_alone(fake, listener):
    def gemini(part):
        candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
        usage = {"promptTokenCount": 10, "candidatesTokenCount": 5, "totalTokenCount": 15}
        body = json.dumps({"candidates": [candidate], "usageMetadata": usage})
        return Fault(200, raw=f"data: {body}\n\n" if listener else body)

    signature = provider_gemini.signature("add")
    call = {"functionCall": {"name": "add", "args": {"a": 1, "b": 2}}}
    fake.script = [gemini(call | {"thoughtSignature": signature}), Fault(401), "3"]
    models = [fake.model("litellm-openai", "gemini/gemini-3-pro-preview"), fake.model("openai")]
    result = await LLMAgent(model=models, tools=[add]).call("1 + 2?", on_event=listener)
    assert result.output == "3" and not result.usage.estimated
    assert fake.requests[1]["contents"][1]["parts"][0]["thoughtSignature"] == signature
    assert signature not in str(fake.requests[2])


def without_markers(value):
    if isinstance(value, dict):
        return {k: without_markers(v) for k, v in value.items() if k != "cache_control"}
    return [without_markers(item) for item in value] if isinstance(value, list) else value


def marked(body):
    return [i for i, message in enumerate(body["messages"]) if "cache_control" in str(message)]


async def test_claude_gets_cache_markers_on_a_stable_prefix(fake):
    fake.script = [Say(calls=[("add", {"a": n, "b": n})] * 2) for n in range(3)] + ["Done."]
    await LLMAgent(model=fake.model("anthropic"), system_prompt="Add.", tools=[add]).call("Go.")
    assert [marked(body) for body in fake.requests] == [[0], [0, 2], [2, 4], [4, 6]]
    assert all("cache_control" in body["system"][-1] for body in fake.requests)
    last = without_markers(fake.requests[-1])
    for body in map(without_markers, fake.requests):
        assert body == last | {"messages": last["messages"][: len(body["messages"])]}


async def test_no_markers_are_sent_where_they_would_not_pay_or_are_not_wanted(fake):
    await LLMAgent(model=fake.model("anthropic")).call("A lone question.")
    for model in fake.model("anthropic", prompt_cache=False), fake.model("litellm-openai"):
        await LLMAgent(model=model, system_prompt="Add.", tools=[add]).call("Go.")
    assert "cache_control" not in str(fake.requests)


async def test_an_output_schema_is_enforced(fake, adapter, listener):
    fake.script = ['{"name": "Lima"}']
    agent = LLMAgent(model=fake.model(adapter), output_type=City)
    assert (await agent.call("Where?", on_event=listener)).output == City("Lima")
    [body] = fake.requests
    enforced = body.get("response_format") or body.get("output_format") or body["output_config"]
    assert "'name': {" in str(enforced)


@pytest.mark.parametrize(
    "options", [{"tools": [add]}, {"settings": {"response_format": None}}], ids=["tools", "off"]
)
@pytest.mark.parametrize("adapter", ["openai", "anthropic"])
async def test_a_schema_that_cannot_be_enforced_is_in_the_prompt(fake, adapter, options):
    fake.script = ['{"name": "Lima"}']
    await LLMAgent(model=fake.model(adapter), output_type=City, **options).call("Where?")
    [body] = fake.requests
    assert not body.keys() & {"response_format", "output_format", "output_config", "tool_choice"}
    assert '"name": {' in str(body.get("system") or body["messages"][0])


@pytest.fixture
def as_openai(monkeypatch):
    """Take the fake provider for api.openai.com."""
    monkeypatch.setattr("loopwright.models.openai.provider_at", lambda url: "openai")


def test_only_openais_own_hosts_count_as_openai():
    hosts = ["api.openai.com", "eu.api.openai.com", "api.openai.com.example", "myapi.openai.com"]
    assert [provider_at(f"https://{host}/v1") for host in hosts] == ["openai", "openai", None, None]


async def test_openai_itself_gets_max_completion_tokens_and_its_key(fake, as_openai, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    await LLMAgent(model=fake.model(api_key=None), settings={"max_tokens": 50}).call("Hi")
    [body], [headers] = fake.requests, fake.headers
    assert body["max_completion_tokens"] == 50 and "max_tokens" not in body
    assert KEY in headers["authorization"]


@pytest.mark.parametrize("adapter", ["openai", "litellm-openai"])
async def test_openai_itself_gets_a_response_format_beside_tools(fake, as_openai, adapter):
    fake.script = [Say(calls=[("add", {"a": 1, "b": 2})]), '{"name": "Lima"}']
    agent = LLMAgent(model=fake.model(adapter), output_type=City, tools=[add])
    assert (await agent.call("Where?")).output == City("Lima")
    for body in fake.requests:
        assert "name" in body["response_format"]["json_schema"]["schema"]["properties"]
        assert body["tools"] and body["messages"][0] == {"role": "user", "content": "Where?"}


async def test_a_call_that_a_provider_would_refuse_goes_back_in_a_form_that_it_takes(fake, adapter):
    call = ToolCall("multi_tool_use.parallel", {"text": "half \ud83d"}, id="a")
    messages = [
        Message.user("Go."),
        Message("assistant", tool_calls=(call,)),
        Message("tool", "No such tool.", call_id="a", is_error=True),
    ]
    await fake.model(adapter).complete(Request(messages, tools=[ADD]))
    assert "'multi_tool_use_parallel'" in str(fake.requests[0]["messages"])
