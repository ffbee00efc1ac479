"""A broken reply never passes for a whole one, and one that has a single meaning is taken."""

import json

import pytest

from loopwright import ConfigError, LLMAgent, Message, partial_result
from loopwright.models import (
    ContextOverflowError,
    FilteredError,
    ModelError,
    QuotaError,
    RateLimitError,
    Request,
    TruncatedReplyError,
    UnavailableError,
)
from loopwright.stores import SQLiteStore
from tests.support import wire
from tests.support.provider import Fault, Say
from tests.support.wire import USAGE, body, chunk, completion, events

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])


async def failure(model, on_event=None, **options):
    with pytest.raises(ModelError) as caught:
        await LLMAgent(model=model, **options).call("Hi", on_event=on_event)
    return caught.value


async def ignore(text):
    pass


def call(arguments, name="act", **more):
    return {
        "index": 0,
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    } | more


@asyncio_only
@pytest.mark.parametrize(
    ("adapter", "name"),
    [("openai", "m"), ("litellm-openai", "openai/m"), ("litellm-openai", "deepseek/m")],
)
async def test_a_finish_reason_that_means_failure_is_one(fake, adapter, name, listener):
    for word, kind in [
        ("insufficient_system_resource", UnavailableError),
        ("abort", UnavailableError),
        ("error", UnavailableError),
        ("network_error", UnavailableError),
        ("function_call_filter: MALFORMED_FUNCTION_CALL", UnavailableError),
        ("model_length", ContextOverflowError),
        ("sensitive", FilteredError),
    ]:
        fake.script = wire.chat({"content": "Half"}, word)
        assert type(await failure(fake.model(adapter, name, attempts=1), listener)) is kind, word


@asyncio_only
@pytest.mark.parametrize(
    ("word", "kind"),
    [
        ("schema_enforcement_failed", UnavailableError),
        ("server_timeout", UnavailableError),
        ("model_context_window_exceeded", ContextOverflowError),
    ],
)
async def test_claudes_own_stop_reason_keeps_a_tool_from_running(fake, listener, word, kind):
    ran = []

    def act() -> None:
        ran.append(1)

    use = {"type": "tool_use", "id": "a", "name": "act", "input": {}}
    fake.script = [wire.claude([use], word, stream=listener)]
    error = await failure(fake.model("anthropic", attempts=1), listener, tools=[act])
    assert (type(error), ran, partial_result(error).usage.total_tokens) == (kind, [], 15)


@asyncio_only
@pytest.mark.parametrize("word", ["MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE"])
async def test_a_reply_that_gemini_calls_malformed_is_asked_for_again(fake, listener, word):
    fake.script = [wire.gemini("Half", word, stream=listener), "Whole"]
    agent = LLMAgent(model=fake.model("anthropic", "gemini/gemini-3.8-flash"))
    assert (await agent.call("Hi", on_event=listener)).output == "Whole"


@asyncio_only
async def test_a_reply_that_bedrock_calls_malformed_is_asked_for_again(fake, listener, monkeypatch):
    from tests.support import provider_bedrock

    monkeypatch.setitem(provider_bedrock._FINISH, "broken", "malformed_model_output")
    fake.script = [Say("Half", finish="broken"), "Whole"]
    settings = {"aws_region_name": "us-east-1"}
    model = fake.model("anthropic", "bedrock/us.anthropic.claude-sonnet-5-5", settings=settings)
    assert (await LLMAgent(model=model).call("Hi", on_event=listener)).output == "Whole"


@asyncio_only
@pytest.mark.parametrize("adapter", ["openai", "litellm-openai"])
async def test_a_gateways_word_does_not_hide_the_providers(fake, adapter, listener):
    whole, last = completion({"content": "Half"}), chunk({"content": "Half"}, "stop", usage=USAGE)
    for reply in whole, last:
        reply["choices"][0]["native_finish_reason"] = "MALFORMED_FUNCTION_CALL"
    fake.script = [events(last, "[DONE]") if listener else body(whole)]
    error = await failure(fake.model(adapter, "openrouter/x/y", attempts=1), listener)
    assert "MALFORMED_FUNCTION_CALL" in str(error)


async def test_a_tool_call_that_the_server_left_as_text_is_no_answer(fake, listener):
    def act() -> None: ...

    leaked = '<tool_call>\n{"name": "act", "arguments": {}}\n</tool_call>'
    fake.script = [f"I will act.\n{leaked}", f"It looks like this:\n```\n{leaked}\n```"]
    result = await LLMAgent(model=fake.model(), tools=[act]).call("Hi", on_event=listener)
    assert result.output.startswith("It looks like this")


@pytest.mark.parametrize("adapter", ["openai", "litellm-openai"])
async def test_an_unknown_finish_reason_is_no_answer_until_it_is_declared(fake, adapter, listener):
    fake.script = wire.chat({"content": "Yes."}, "tea_time")
    error = await failure(fake.model(adapter), listener)
    assert "finish_reasons=['tea_time']" in str(error)
    assert (fake.count, error.usage.output_tokens) == (1, 5)
    agent = LLMAgent(model=fake.model(adapter, finish_reasons=["tea_time"]))
    assert (await agent.call("Hi", on_event=listener)).output == "Yes."


def test_finish_reasons_are_a_list(fake):
    with pytest.raises(ConfigError, match="list of texts"):
        fake.model(finish_reasons="done")


@asyncio_only
async def test_a_reply_that_model_armor_stopped_is_filtered(fake, listener):
    fake.script = [wire.gemini("The first half of", "MODEL_ARMOR", stream=bool(listener))]
    error = await failure(fake.model("anthropic", "gemini/gemini-3.8-flash"), listener)
    assert isinstance(error, FilteredError)


@asyncio_only
@pytest.mark.parametrize("adapter", ["openai", "litellm-openai"])
async def test_a_refusal_on_the_responses_api_is_one(fake, adapter, listener):
    fake.script = [Say("I will not.", finish="refusal")]
    name = "gpt-5.5-pro" if adapter == "openai" else "openai/gpt-5.5-pro"
    error = await failure(fake.model(adapter, name), listener)
    assert type(error) is FilteredError and "I will not." in str(error)


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        ({"incomplete_details": {"reason": "max_output_tokens"}}, TruncatedReplyError),
        ({"incomplete_details": {"reason": "reasoning_deadline_exceeded"}}, UnavailableError),
        ({}, UnavailableError),
        ({"status": "failed", "error": {"code": "rate_limit_exceeded"}}, RateLimitError),
        ({"status": "failed", "error": {"code": "invalid_prompt"}}, FilteredError),
    ],
)
async def test_a_response_that_is_not_completed_is_an_error(fake, listener, ending, kind):
    half = {"type": "message", "content": [{"type": "output_text", "text": "Half"}]}
    fake.script = [wire.response([half], stream=listener, **{"status": "incomplete"} | ending)]
    assert type(await failure(fake.model(api="responses", attempts=1), listener)) is kind


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        ("null", {}),
        (" ", {}),
        ("[]", {}),
        (json.dumps('{"a": 1}'), {"a": 1}),
        ('```json\n{"a": 1}\n```', {"a": 1}),
        ('{}{"a": 1}', {"a": 1}),
        ('{"a": 1}{"a": 1}', {"a": 1}),
        ('{"a": "two\nlines"}', {"a": "two\nlines"}),
        ('{"a": 1}{"a": 2}', None),
        ('{"a": 1, "a": 2}', None),
        ('{"a": 1} and then', None),
        ('{"a": 1e999}', None),
        ('{"a":' * 120 + "1" + "}" * 120, None),
    ],
    ids=lambda value: str(value)[:20],
)
@asyncio_only
async def test_arguments_are_read_if_they_have_one_meaning(fake, arguments, meant):
    fake.script = lambda request: Say(calls=[("act", arguments)])
    for on_text in None, ignore:
        reply = await fake.model().complete(Request([Message.user("Hi")], on_text=on_text))
        [made] = reply.message.tool_calls
        assert (made.args, made.malformed) == (({}, arguments) if meant is None else (meant, None))


@pytest.mark.parametrize(
    ("deltas", "meant"),
    [
        ([call('{"a":', id="x"), call("1}", id="x")], [1]),
        ([call('{"a":', id="x"), call("1}", id="null")], [1]),
        ([call('{"a":'), call("1}")], [1]),
        ([call('{"a": 1}'), call('{"a": 2}')], [1, 2]),
        ([call('{"a": 1}', id="x"), call('{"a": 2}', id="y")], [1, 2]),
        ([call('{"a": 1}', "functions.act<|channel|>commentary")], [1]),
    ],
)
async def test_streamed_calls_are_told_apart_without_an_index(fake, deltas, meant):
    fake.script = [events(*(chunk({"tool_calls": [d]}) for d in deltas), chunk({}, "stop"))]
    reply = await fake.model().complete(Request([Message.user("Hi")], on_text=ignore))
    made = [(each.name, each.args) for each in reply.message.tool_calls]
    assert made == [("act", {"a": a}) for a in meant]


async def test_a_server_may_ignore_whether_it_was_asked_to_stream(fake, listener):
    said, end = chunk({"content": "Yes."}), chunk({}, "stop", usage=USAGE)
    for reply in [
        Fault(200, raw=json.dumps(completion({"content": "Yes."}), indent=2)),
        events(said, chunk(None, usage=USAGE), "[DONE]"),
        Fault(
            200,
            raw=f"data:{json.dumps(said)}\r\n\r\ndata: {json.dumps(end)}",
        ),
    ]:
        fake.script = [reply]
        result = await LLMAgent(model=fake.model()).call("Hi", on_event=listener)
        assert (result.output, result.usage.total_tokens) == ("Yes.", 15)


@asyncio_only
@pytest.mark.parametrize("name", ["openai/m", "hosted_vllm/m"])
async def test_litellm_stops_streaming_from_a_server_that_cannot(fake, name):
    fake.script, heard = lambda request: body(completion({"content": "Yes."})), []
    agent = LLMAgent(model=fake.model("litellm-openai", name))
    for _ in range(2):
        assert (await agent.call("Hi", on_event=heard.append)).output == "Yes."
    assert [bool(request.get("stream")) for request in fake.requests] == [True, False, False]
    assert wire.shown(heard) == "Yes.Yes."


async def test_an_event_of_16_megabytes_is_read(fake):
    fake.script = [events(chunk({"content": "x" * 2**24}, "stop"))]
    reply = await fake.model().complete(Request([Message.user("Hi")], on_text=ignore))
    assert len(reply.message.text) == 2**24


async def test_odd_values_in_a_stored_run_are_model_errors_or_go_to_the_model(fake, tmp_path):
    def act(a: object = None) -> None: ...

    def nested(depth):
        return Say(calls=[("act", '{"a":' * depth + "1" + "}" * depth)])

    async def run(*script):
        fake.script = list(script)
        agent = LLMAgent(model=fake.model(attempts=1), tools=[act])
        return await agent.call("Hi", store=store, run_id=str(fake.count))

    store = SQLiteStore(tmp_path / "runs.db")
    with pytest.raises(FilteredError, match="why"):
        await run(body(completion({"refusal": {"why": "No."}})))
    with pytest.raises(UnavailableError):
        await run(body(completion({"content": "Yes.", "extra_content": {"a": float("nan")}})))
    deep = json.loads("[" * 88 + "]" * 88)
    assert (await run(body(completion({"content": "Yes.", "extra_content": deep})))).completed
    endless = completion({"content": "Yes."}, usage={"prompt_tokens": float("inf")})
    for absurd in endless, completion({"content": "Yes."}, usage={"prompt_tokens": 10**400}):
        with pytest.raises(UnavailableError, match="impossible count") as caught:
            await run(body(absurd))
        assert partial_result(caught.value).usage.estimated
    messages = (await run(nested(90), nested(120), "Sorry.")).state.messages
    assert [message.is_error for message in messages if message.role == "tool"] == [False, True]


def refusal(status, message, **fields):
    return body({"error": {"message": message, **fields}}, status)


@asyncio_only
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (refusal(400, "This model's maximum prompt length is 131072"), ContextOverflowError),
        (refusal(400, "No.", code="input_too_large"), ContextOverflowError),
        (refusal(400, "Input tokens exceed the configured limit"), ContextOverflowError),
        (refusal(400, "Please reduce the length of the messages."), ContextOverflowError),
        (refusal(400, "longer than the maximum model length of 4096"), ContextOverflowError),
        (refusal(400, "Failed to call a function.", code="tool_use_failed"), UnavailableError),
        (refusal(400, "Failed to generate JSON.", code="json_validate_failed"), UnavailableError),
        (refusal(403, 'Your input was flagged for "violence"'), FilteredError),
        (refusal(429, "No.", code="project_spend_limit_exceeded"), QuotaError),
        (
            refusal(400, "You have reached your specified API usage limits. You will regain"),
            QuotaError,
        ),
    ],
)
@pytest.mark.parametrize("adapter", ["openai", "litellm-openai"])
async def test_each_providers_wording_gives_the_error_that_says_what_to_do(
    fake, adapter, fault, kind
):
    fake.script = [fault]
    assert type(await failure(fake.model(adapter, attempts=1))) is kind


@asyncio_only
@pytest.mark.parametrize("adapter", ["openai", "anthropic"])
async def test_geminis_wait_is_read_from_the_body(fake, adapter, listener):
    def exhausted(quota):
        details = [{"violations": [{"quotaId": quota}]}, {"retryDelay": "37s"}]
        return refusal(429, "You exceeded your quota.", code=429, details=details)

    model = fake.model(adapter, "gemini/gemini-3.8-flash", attempts=1)
    fake.script = [exhausted("RequestsPerMinutePerProject"), exhausted("RequestsPerDayPerProject")]
    error = await failure(model, listener)
    assert (type(error), error.retry_after) == (RateLimitError, 37)
    assert type(await failure(model, listener)) is QuotaError


async def test_a_secret_in_any_header_is_hidden_when_the_provider_repeats_it(fake, adapter):
    headers = {"X-Gateway-Auth": "Token 5f2c9b7e41d0aa", "Cookie": "id=77aa12"}
    fake.script = [Fault(403, "Neither 5f2c9b7e41d0aa nor id=77aa12 is known.")]
    error = await failure(fake.model(adapter), settings={"extra_headers": headers})
    assert "Neither [hidden] nor [hidden] is known." in str(error)


def weather(city: str):
    return "Sunny."


@asyncio_only
@pytest.mark.parametrize("adapter", ["openai", "litellm-openai"])
async def test_a_tool_call_that_the_server_lost_is_no_silent_answer(fake, adapter, listener):
    model, bare = fake.model(adapter, attempts=1), '{"name": "weather", "arguments": {"city": "x"}}'
    for text in bare, f"{bare}\n</tool_call>", bare.replace("arguments", "parameters"):
        fake.script = wire.chat({"content": text})
        assert "passed on as text" in str(await failure(model, listener, tools=[weather]))
    agent = LLMAgent(model=model, tools=[weather])
    fake.script = wire.chat({"content": (other := bare.replace("weather", "Ada"))})
    assert (await agent.call("Hi", on_event=listener)).output == other
    fake.script = wire.chat({"content": "Let me look."}, "tool_calls")
    error = await failure(model, listener, tools=[weather])
    assert error.retryable and "its server sent none" in str(error)
    agent = LLMAgent(model=fake.model(adapter, finish_reasons=["tool_calls"]), tools=[weather])
    assert (await agent.call("Hi", on_event=listener)).output == "Let me look."
