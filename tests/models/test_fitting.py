"""A request is fitted to its provider, by a profile or by what the server refuses."""

from dataclasses import dataclass, field
from typing import Any, Literal

import pytest
from pydantic import BaseModel, Field

from loopwright import ConfigError, LLMAgent, Memory, Message, ToolCall
from loopwright.models import LiteLLMModel, ModelError, OpenAIModel, Request, ToolSpec
from tests.support import wire
from tests.support.provider import KEY, Fault, Provider, Say
from tests.support.wire import memory_of

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])

ADD = ToolSpec("add", "Add.", {"type": "object"})
AWS = {"aws_region_name": "us-east-1"}
# What a summary, another provider, a crash and an import leave behind.
TANGLED = [
    Message("assistant", "Welcome."),
    Message("assistant", "Ask me."),
    Message.notice("A summary."),
    Message("tool", "of a call that was summarised", call_id="gone"),
    Message.user("Add."),
    Message(
        "assistant",
        tool_calls=(ToolCall("add", id="functions.add:0"), ToolCall("add", id="x" * 70)),
    ),
    Message.notice("Hurry."),
    Message("tool", "3", call_id="functions.add:0"),
    Message("assistant", tool_calls=(ToolCall("add", id="functions.add:0"),)),
    Message("tool", "4", call_id="functions.add:0"),
    Message("assistant", "Done."),
]


@dataclass
class City:
    name: str


@dataclass
class Node:
    kids: list["Node"] = field(default_factory=list)


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Home(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")


def add(a: int = 0, b: int = 0) -> int:
    """Add two numbers."""
    return a + b


@asyncio_only
@pytest.mark.parametrize(
    ("vendor", "name"),
    [
        *((vendor, None) for vendor in ["openai", "mistral", "groq", "deepseek", "gemini", "vllm"]),
        ("openai", "openai/responses/gpt-5.6"),
        ("mistral", "mistral/mistral-large-latest"),
        (None, "anthropic/claude-sonnet-5-5"),
        (None, "gemini/gemini-3.8-flash"),
        (None, "bedrock/us.anthropic.claude-sonnet-5-5"),
    ],
)
async def test_a_tangled_history_is_taken_at_once_and_nothing_in_it_is_lost(vendor, name):
    with Provider(vendor=vendor) as fake:
        model = fake.model("litellm-openai" if vendor else "anthropic", name)
        if name is None:
            model = fake.model(name="m", provider=vendor)
        settings = AWS if "bedrock" in model.name else {}
        for tools in [ADD], []:
            await model.complete(Request(TANGLED, "Be brief.", tools, settings=settings))
    for body in fake.requests:
        assert all(message.text in str(body) for message in TANGLED)
        assert "no result of this call" in str(body)


@pytest.mark.parametrize(
    ("url", "provider"),
    [
        ("https://api.deepseek.com/v1", "deepseek"),
        ("https://ours.openai.azure.com/openai/v1", "azure"),
        ("https://api.openai.com/v1", "openai"),
        ("https://notopenrouter.ai/v1", "unknown"),
    ],
)
def test_an_address_shows_its_provider(url, provider):
    assert OpenAIModel("m", base_url=url).provider == provider


@pytest.mark.parametrize("option", ["provider", "api"])
def test_a_misspelt_provider_or_api_lists_the_choices(option):
    with pytest.raises(ConfigError, match=r"deepseek|responses"):
        OpenAIModel("m", **{option: "deep-seek"})


@asyncio_only
@pytest.mark.parametrize("adapter", ["openai", "litellm-openai"])
async def test_deepseek_gets_json_mode_and_the_schema_in_the_prompt(adapter):
    with Provider(['{"name": "Lima"}'], vendor="deepseek") as fake:
        name = "deepseek-v4-pro" if adapter == "openai" else "deepseek/deepseek-v4-pro"
        result = await LLMAgent(model=fake.model(adapter, name), output_type=City).call("Where?")
    [body] = fake.requests
    assert result.output == City("Lima") and body["response_format"] == {"type": "json_object"}
    assert '"name": {' in body["messages"][0]["content"]


@asyncio_only
@pytest.mark.parametrize(
    ("kind", "text"),
    [(dict[str, int], '{"a": 1}'), (Node, "{}"), (tuple[int, str], '[1, "a"]'), (list[Any], "[]")],
)
async def test_a_schema_that_claude_cannot_express_goes_in_the_prompt(fake, kind, text):
    fake.script = [text]
    model = fake.model("anthropic", "anthropic/claude-sonnet-5-5")
    await LLMAgent(model=model, output_type=kind).call("Go.")
    [body] = fake.requests
    assert "in this schema" in str(body["system"]) and "output_format" not in body


@asyncio_only
async def test_parameters_that_gemini_cannot_express_are_widened_and_described(fake):
    def adopt(home: Home, place: tuple[int, str], note) -> None: ...

    model = fake.model("anthropic", "gemini/gemini-3.8-flash")
    await LLMAgent(model=model, tools=[adopt, add]).call("Go.")
    odd, plain = fake.requests[0]["tools"][0]["function_declarations"]
    home, place, note = odd["parameters"]["properties"].values()
    assert "'cat'" in str(home) and "'dog'" in str(home)
    assert "integer" in str(place) and "string" in str(place) and "number" in str(note)
    assert "prefixItems" in odd["description"] and plain["description"] == "Add two numbers."


@pytest.mark.parametrize(
    ("name", "options", "tools", "api"),
    [
        ("gpt-5.6", {}, [add], "responses"),
        ("gpt-6.2-sol", {}, [add], "responses"),
        ("gpt-5.4", {"settings": {"reasoning_effort": "low"}}, [add], "responses"),
        ("gpt-5.5-pro", {}, [], "responses"),
        ("house-model", {"api": "responses"}, [], "responses"),
        ("gpt-5.6", {}, [], "chat"),
        ("gpt-5.4", {}, [add], "chat"),
        ("gpt-5.6", {"settings": {"reasoning_effort": "none"}}, [add], "chat"),
        ("gpt-5.6", {"api": "chat"}, [add], "chat"),
        ("gpt-oss-120b", {}, [add], "chat"),
    ],
)
@asyncio_only
async def test_the_responses_api_is_used_where_it_is_needed(fake, name, options, tools, api):
    await LLMAgent(model=fake.model(name=name, **options), tools=tools).call("Hi")
    assert ["responses" if "input" in body else "chat" for body in fake.requests] == [api]


async def test_a_tool_loop_on_the_responses_api(fake, listener):
    fake.script = [Say("Adding.", [("add", {"a": 1})], thinking="A sum."), '{"name": "One"}']
    settings = {"max_tokens": 50, "reasoning_effort": "low", "verbosity": "low"}
    model = fake.model(name="gpt-5.6", provider="openai", settings=settings)
    result = await LLMAgent(model=model, tools=[add], output_type=City).call(
        "Go.", on_event=listener
    )
    assert (result.output, result.usage.total_tokens) == (City("One"), 30)
    body = fake.requests[1]
    kinds = [item.get("type") for item in body["input"]]
    assert kinds == [None, "reasoning", "message", "function_call", "function_call_output"]
    assert (body["store"], body["tools"][0]["strict"], body["max_output_tokens"]) == (
        False,
        False,
        50,
    )
    assert body["reasoning"] == {"effort": "low"} and body["text"].keys() == {"format", "verbosity"}


async def test_commentary_is_no_part_of_the_answer_and_goes_back_with_its_phase(fake, listener):
    said = [
        {
            "type": "message",
            "role": "assistant",
            "phase": phase,
            "content": [{"type": "output_text", "text": text, "annotations": []}],
        }
        for phase, text in (("commentary", "Let me look."), ("final_answer", "Lima."))
    ]
    fake.script = [wire.response(said, stream=listener), "Yes."]
    agent = LLMAgent(model=fake.model(api="responses"), memory=Memory())
    assert (await agent.call("Where?", on_event=listener)).output == "Lima."
    await agent.call("Sure?")
    assert fake.requests[1]["input"][1:3] == said


async def test_a_gateway_without_the_responses_api_gets_chat_completions(fake):
    fake.script = lambda body: Fault(404) if "input" in body else "Yes."
    agent = LLMAgent(model=fake.model(name="gpt-5.6"), tools=[add])
    assert [(await agent.call("Hi")).usage.requests for _ in range(2)] == [2, 1]


def roles(body):
    return " ".join(message["role"] for message in body.get("messages", ()))


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        (lambda body: "tool user" in roles(body), "Unexpected role 'user' after role 'tool'"),
        (lambda body: "'content': None" in str(body), "invalid message content type: <nil>"),
        (lambda body: "system" in roles(body), "System role not supported"),
        (
            lambda body: "'first'" in str(body),
            "Tool call id was first but must be a-z, A-Z, 0-9, with a length of 9.",
        ),
        (
            lambda body: "reasoning_content" not in str(body),
            "The `reasoning_content` in the thinking mode must be passed back",
        ),
        (
            lambda body: "max_tokens" in body,
            "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.",
        ),
        (
            lambda body: "messages" in body,
            "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
        ),
        (
            lambda body: "json_schema" in str(body),
            "This model does not support response format `json_schema`.",
        ),
        (lambda body: "stream_options" in body, "stream_options: Extra inputs are not permitted"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
@asyncio_only
async def test_a_rule_that_a_refusal_names_is_learned_once(fake, wrong, said):
    fake.script = lambda body: Fault(400, said) if wrong(body) else '{"name": "Lima"}'
    history = [
        Message.user("Add."),
        Message("assistant", tool_calls=(ToolCall("add", id="first"),)),
        Message("tool", "0", call_id="first"),
    ]
    model = fake.model(name="house-model", settings={"max_tokens": 50})
    agent = LLMAgent(name="a", model=model, system_prompt="Be brief.", output_type=City)
    for requests in 2, 1:
        result = await agent.call("Go.", memory=memory_of(history), on_event=lambda e: None)
        assert (result.output, result.usage.requests) == (City("Lima"), requests)
        assert "Be brief." in str(fake.requests[-1])


@asyncio_only
async def test_litellm_tries_a_gateways_responses_api_only_when_told_to(fake, monkeypatch):
    said = "To use function tools, use /v1/responses"
    fake.script = lambda body: "Yes." if "input" in body else Fault(400, said)
    monkeypatch.setenv("OPENAI_BASE_URL", fake.url)
    await LLMAgent(model=LiteLLMModel("openai/gpt-5.6", api_key=KEY), tools=[add]).call("Hi")
    assert ["input" in body for body in fake.requests] == [False, True]


async def test_a_blank_result_is_given_words(fake):
    call = Message("assistant", tool_calls=(ToolCall("add", id="a"),))
    memory = memory_of([Message.user("Add."), call, Message("tool", " ", call_id="a")])
    await LLMAgent(name="a", model=fake.model()).call("Go.", memory=memory)
    assert fake.requests[0]["messages"][2]["content"] == "(no output)"


async def test_a_refusal_that_refitting_does_not_mend_is_final(fake):
    fake.script = lambda body: Fault(400, "System role not supported")
    with pytest.raises(ModelError, match="System role") as caught:
        await LLMAgent(model=fake.model(), system_prompt="Be brief.").call("Hi")
    assert (type(caught.value), fake.count) == (ModelError, 2)
