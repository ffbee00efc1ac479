import json
import sys

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as semconv
from opentelemetry.trace import SpanKind, StatusCode, get_current_span

from loopwright import (
    ConfigError,
    Guard,
    Image,
    LLMAgent,
    MapFlow,
    Message,
    Paused,
    RequestStarted,
    Retry,
    SequentialFlow,
    ToolError,
    Tracing,
    Usage,
    as_agent,
    ask,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, ScriptedReply, tool_call
from tests.support.cancelling import every_cancellation
from tests.support.provider import Provider, Say
from tests.support.viewed import refine

pytestmark = pytest.mark.anyio


class Traces:
    def __init__(self):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("test").start_as_current_span

    @property
    def spans(self):
        return self.exporter.get_finished_spans()

    def one(self, name):
        return next(span for span in self.spans if span.name == name)

    def paths(self):
        by_id = {span.context.span_id: span for span in self.spans}

        def path(span):
            return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return sorted(map(path, self.spans))


@pytest.fixture
def traces(caplog):
    yield Traces()
    assert caplog.get_records("call") == []  # neither the SDK nor the listener complained


def assistant():
    def look_up(word: str) -> str:
        if word == "bad":
            raise ToolError("secret complaint")
        return "secret result"

    last = ScriptedReply("secret reply", usage=Usage(30, 5, cached_tokens=20))
    replies = [tool_call("look_up", word="secret word"), tool_call("look_up", word="bad"), last]
    model = ScriptedModel(replies, name="bedrock/nova", price=(1, 1))
    return SequentialFlow([LLMAgent(name="bot", model=model, tools=[look_up])], name="desk")


async def test_spans_follow_the_conventions_and_nest_under_the_callers(traces):
    with traces.span("request"):
        await assistant().call("secret task", on_event=Tracing(traces.provider))
    bot = "request > invoke_workflow desk > invoke_agent bot"
    assert traces.paths()[2:] == [
        bot,
        *[f"{bot} > chat nova"] * 3,
        *[f"{bot} > execute_tool look_up"] * 2,
    ]
    chat = [span for span in traces.spans if span.kind is SpanKind.CLIENT][-1]
    assert {k: v for k, v in chat.attributes.items() if k.startswith("gen_ai")} == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "aws.bedrock",
        "gen_ai.request.model": "nova",
        "gen_ai.usage.input_tokens": 30,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cost": 0.000035,
        "gen_ai.usage.cache_read.input_tokens": 20,
        "gen_ai.response.finish_reasons": ("stop",),
    }
    good, bad = (span for span in traces.spans if span.name == "execute_tool look_up")
    assert good.attributes["gen_ai.tool.call.id"] == "call_1"
    assert (good.status.is_ok, bad.attributes["error.type"]) == (True, "tool_error")
    assert traces.one("invoke_agent bot").attributes["gen_ai.agent.name"] == "bot"
    assert not any("secret" in span.to_json() for span in traces.spans)


@pytest.mark.parametrize(
    ("name", "given", "provider"),
    [("gpt-4o", None, "openai"), ("grok", "xai", "x_ai"), ("openai/gpt-oss", "groq", "groq")],
)
async def test_a_chat_span_tells_of_the_provider_and_its_response(traces, name, given, provider):
    settings = {"max_tokens": 99, "temperature": 0, "extra_headers": {"x-key": "secret"}}
    with Provider([Say("Hello", usage=(30, 9, 20, 4), reasoning_tokens=6)]) as fake:
        agent = LLMAgent(model=fake.model("openai", name, provider=given), settings=settings)
        await agent.call("hi", on_event=Tracing(traces.provider))
    chat = traces.one(f"chat {name}")
    told = {k: v for k, v in chat.attributes.items() if k.startswith("gen_ai")}
    assert told.pop("gen_ai.usage.cost", None) == chat.attributes.get("loopwright.cost_usd")
    assert told == {
        semconv.GEN_AI_OPERATION_NAME: "chat",
        semconv.GEN_AI_PROVIDER_NAME: provider,
        semconv.GEN_AI_REQUEST_MODEL: name,
        semconv.GEN_AI_REQUEST_MAX_TOKENS: 99,
        semconv.GEN_AI_REQUEST_TEMPERATURE: 0,
        semconv.GEN_AI_RESPONSE_ID: "chatcmpl-1",
        semconv.GEN_AI_RESPONSE_MODEL: name,
        semconv.GEN_AI_RESPONSE_FINISH_REASONS: ("stop",),
        semconv.GEN_AI_USAGE_INPUT_TOKENS: 30,
        semconv.GEN_AI_USAGE_OUTPUT_TOKENS: 9,
        "gen_ai.usage.cache_read.input_tokens": 20,
        "gen_ai.usage.cache_write.input_tokens": 4,
        "gen_ai.usage.reasoning.output_tokens": 6,
    }
    assert chat.attributes["server.address"] == "127.0.0.1"
    assert "secret" not in chat.to_json()


@pytest.mark.parametrize(
    ("name", "provider", "model"),
    [
        ("openrouter/meta-llama/llama-3", "openrouter", "meta-llama/llama-3"),
        ("meta-llama/llama-3", "unknown", "meta-llama/llama-3"),
        ("openai", "unknown", "openai"),
    ],
)
async def test_only_a_known_prefix_is_taken_for_the_provider(traces, name, provider, model):
    agent = LLMAgent(model=ScriptedModel(["Hello"], name=name))
    await agent.call("hi", on_event=Tracing(traces.provider))
    keys = "gen_ai.provider.name", "gen_ai.request.model"
    assert [tuple(map(span.attributes.get, keys)) for span in traces.spans] == [
        (provider, model)
    ] * 2


async def test_contents_are_recorded_when_asked_for(traces):
    await assistant().call("secret task \ud800", on_event=Tracing(traces.provider, contents=True))
    bot, tool = traces.one("invoke_agent bot"), traces.one("execute_tool look_up")
    assert json.loads(bot.attributes["gen_ai.input.messages"]) == [
        {"role": "user", "parts": [{"type": "text", "content": "secret task ?"}]}
    ]
    assert "secret reply" in bot.attributes["gen_ai.output.messages"]
    assert tool.attributes["gen_ai.tool.call.arguments"] == '{"word": "secret word"}'
    assert tool.attributes["gen_ai.tool.call.result"] == "secret result"


async def test_a_steps_own_spans_nest_under_it_in_tasks_and_threads(traces):
    def fetch(number):
        with traces.span("query"):
            return number

    async with MapFlow(fetch, concurrency=2).start(
        range(5), on_event=Tracing(traces.provider)
    ) as run:
        await run.result()
    top = "invoke_workflow map"
    assert traces.paths() == [top, *[f"{top} > fetch"] * 5, *[f"{top} > fetch > query"] * 5]


async def test_it_also_works_behind_an_async_listener(traces):
    tracing = Tracing(traces.provider)

    async def listener(event):
        tracing(event)

    with traces.span("request"):
        await refine().call("go", on_event=listener)
    assert traces.paths().count("request > invoke_workflow refine > writer") == 3
    loop = traces.one("invoke_workflow refine")
    assert loop.attributes["loopwright.stopped"] == "StoppedByLimit"
    assert loop.attributes["loopwright.cost_usd"] == 0.033
    assert [event.attributes["score"] for event in loop.events] == [0.4, 0.9, 0.7]


async def test_a_failure_gives_its_type_but_not_its_text(traces):
    def fail(message):
        raise KeyError(message)

    with pytest.raises(KeyError):
        await Retry(fail, attempts=2, wait=0).call("secret", on_event=Tracing(traces.provider))
    assert [span.attributes["error.type"] for span in traces.spans] == ["KeyError"] * 3
    assert {span.status.status_code for span in traces.spans} == {StatusCode.ERROR}
    assert traces.spans[-1].events[0].name == "loopwright.retrying"
    assert not any("secret" in span.to_json() for span in traces.spans)


async def test_a_pause_is_no_error(traces, tmp_path):
    async with SQLiteStore(tmp_path / "runs.db") as store:
        with pytest.raises(Paused):
            await SequentialFlow([ask]).call("?", store=store, on_event=Tracing(traces.provider))
    assert [span.attributes.get("loopwright.paused") for span in traces.spans] == [True] * 3
    assert all(span.status.is_ok for span in traces.spans)


@every_cancellation
async def test_a_cancellation_ends_every_span(traces, cancel):
    ready = anyio.Event()

    async def hang(_):
        ready.set()
        await anyio.sleep_forever()

    flow = SequentialFlow([LLMAgent(name="bot", model=ScriptedModel(hang))])
    with traces.span("request") as request:
        await cancel(flow, "go", ready, on_event=Tracing(traces.provider))
        assert get_current_span() is request
    assert traces.paths()[-1].endswith("sequence > invoke_agent bot > chat scripted")
    assert traces.one("invoke_agent bot").attributes["loopwright.cancelled"]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    with pytest.raises(ConfigError, match=r"loopwright\[otel\]"):
        Tracing()


async def test_a_call_that_outlives_its_run_does_not_leave_a_span_open(traces):
    started = anyio.Event()

    async def linger(_):
        started.set()
        await anyio.sleep_forever()

    async with anyio.create_task_group() as background:

        async def spawn(message):
            background.start_soon(as_agent(linger).call, message)
            await started.wait()

        await as_agent(spawn).call("go", on_event=Tracing(traces.provider))
        background.cancel_scope.cancel()
    assert traces.paths() == ["spawn", "spawn > linger"]


def chats(traces, attribute):
    found = [span.attributes for span in traces.spans if span.name.startswith("chat")]
    return [json.loads(each[attribute]) for each in found]


async def test_a_chat_span_has_all_that_was_sent_and_the_reply(traces):
    def add(a: int) -> int:
        """Add two."""
        return a + 2

    model = ScriptedModel([tool_call("add", a=3), "5"])
    agent = LLMAgent(model=model, system_prompt="Be brief.", tools=[add])
    pictures = [Image("data:image/png;base64,AAAA"), Image("https://example.com/a.png")]
    tracing = Tracing(traces.provider, contents=True)
    await agent.call(Message.user("2+3?", images=pictures), on_event=tracing)

    first, second = chats(traces, "gen_ai.input.messages")
    assert first[0]["parts"] == [
        {"type": "text", "content": "2+3?"},
        {"type": "blob", "modality": "image", "mime_type": "image/png", "content": "AAAA"},
        {"type": "uri", "modality": "image", "uri": "https://example.com/a.png"},
    ]
    [[asked], [answered]] = chats(traces, "gen_ai.output.messages")
    [call] = asked["parts"]
    assert call == {"type": "tool_call", "id": call["id"], "name": "add", "arguments": {"a": 3}}
    response = {"type": "tool_call_response", "id": call["id"], "response": "5"}
    assert second == [
        *first,
        {"role": "assistant", "parts": [call]},
        {"role": "tool", "parts": [response]},
    ]
    assert answered["parts"] == [{"type": "text", "content": "5"}]
    assert chats(traces, "gen_ai.system_instructions")[0] == [
        {"type": "text", "content": "Be brief."}
    ]
    [tool] = chats(traces, "gen_ai.tool.definitions")[0]
    assert (tool["type"], tool["name"], tool["description"]) == ("function", "add", "Add two.")
    assert tool["parameters"]["required"] == ["a"]


async def test_every_span_has_the_run_and_the_conversation_and_requests_the_cost(traces, tmp_path):
    async with SQLiteStore(tmp_path / "runs.db") as store:
        options = {"store": store, "run_id": "job", "memory": store.memory("thread")}
        result = await assistant().call("go", on_event=Tracing(traces.provider), **options)
    assert {span.attributes["loopwright.run_id"] for span in traces.spans} == {"job"}
    assert {span.attributes["gen_ai.conversation.id"] for span in traces.spans} == {"thread"}
    costs = [span.attributes.get("gen_ai.usage.cost", 0) for span in traces.spans]
    assert sum(costs) == pytest.approx(result.usage.cost)
    totals = [each["total"] for each in chats(traces, "langfuse.observation.cost_details")]
    assert sum(totals) == pytest.approx(result.usage.cost)


async def test_what_a_guard_withholds_stays_out_of_chat_spans(traces):
    def card() -> str:
        return "card 4111"

    agent = LLMAgent(model=ScriptedModel([tool_call("card"), "It is 4111."]), tools=[card])
    guarded = Guard(agent, output=lambda reply: reply.replace("4111", "****"))
    await guarded.call("Which card?", on_event=Tracing(traces.provider, contents=True))
    recorded = json.dumps([dict(span.attributes) for span in traces.spans])
    assert "It is ****." in recorded
    assert "4111" not in recorded


async def test_a_listener_gets_the_request_with_no_key_and_json_lines_leave_it_out():
    settings = {"temperature": 0.5, "extra_headers": {"x-token": "hunter2"}}
    agent = LLMAgent(model=ScriptedModel(["Hi"]), system_prompt="Be brief.", settings=settings)
    heard = []
    await agent.call("Hello", on_event=heard.append)
    [request] = [event.request for event in heard if isinstance(event, RequestStarted)]
    assert (request.system, request.settings) == ("Be brief.", {"temperature": 0.5})
    assert [message.text for message in request.messages] == ["Hello"]
    assert "Be brief." not in "".join(event.to_json() for event in heard)
