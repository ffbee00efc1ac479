"""Providers' faults, through the real SDKs."""

import socket
import time
import traceback
from email.utils import formatdate

import pytest

from loopwright import ConfigError, LLMAgent, partial_result
from loopwright.models import (
    AuthenticationError,
    ContextOverflowError,
    EmptyReplyError,
    FilteredError,
    LiteLLMModel,
    ModelError,
    OpenAIModel,
    QuotaError,
    RateLimitError,
    TruncatedReplyError,
    UnavailableError,
)
from tests.support.provider import HANG, KEY, OVERFLOW, QUOTA, Fault, Say

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]


async def failure(model, on_event=None, **options):
    with pytest.raises(ModelError) as caught:
        await LLMAgent(model=model, **options).call("Hi", on_event=on_event)
    return caught.value


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("fault", "kind", "requests", "advice"),
    [
        (Fault(429, "Slow down."), RateLimitError, 3, "requests_per_minute="),
        (Fault(429, "Request too large for gpt-4o"), ContextOverflowError, 1, "Send less"),
        (QUOTA, QuotaError, 1, "Add credit"),
        (Fault(500), UnavailableError, 3, "Try again later"),
        (Fault(529, "Overloaded"), UnavailableError, 3, "fallback"),
        (Fault(502, raw="<html>Bad gateway</html>"), UnavailableError, 3, "Try again later"),
        (Fault(200, raw="<html>Welcome</html>"), UnavailableError, 3, ""),
        (Say(after=0, then="drop"), UnavailableError, 3, ""),
        (Fault(401, "Wrong key."), AuthenticationError, 1, "api_key="),
        (Fault(404, "No such model."), ModelError, 1, "name"),
        (Fault(400, "Bad top_p."), ModelError, 1, "Bad top_p."),
        (OVERFLOW, ContextOverflowError, 1, "context_window="),
        (Fault(400, "Blocked by content filtering policy"), FilteredError, 1, "Reword"),
        (Say("No.", finish="refusal"), FilteredError, 1, "It said: 'No.'"),
        (Say(finish="filtered"), FilteredError, 1, "Reword"),
        (Say("Once upon", finish="length"), TruncatedReplyError, 1, "max_tokens"),
    ],
)
async def test_a_fault_has_its_type_and_is_retried_only_if_it_can_pass(
    fake, adapter, fault, kind, requests, advice
):
    fake.script = lambda body: fault
    error = await failure(fake.model(adapter))
    assert type(error) is kind and advice in str(error)
    assert fake.count == partial_result(error).usage.requests == requests


async def test_a_429_is_waited_out_for_as_long_as_it_asks(fake, adapter):
    times, events = [], []

    def script(body):
        times.append(time.monotonic())
        return "42" if len(times) > 1 else Fault(429, retry_after=0.1)

    fake.script = script
    result = await LLMAgent(model=fake.model(adapter)).call("Hi", on_event=events.append)
    assert (result.output, result.usage.requests, result.usage.total_tokens) == ("42", 2, 15)
    assert times[1] - times[0] >= 0.1
    assert [event.type for event in events].count("retrying") == 1


async def test_a_very_long_retry_after_is_reported_at_once(fake, adapter):
    fake.script = [Fault(429, retry_after=formatdate(time.time() + 3600, usegmt=True))]
    error = await failure(fake.model(adapter))
    assert (type(error), error.status, fake.count) == (RateLimitError, 429, 1)
    assert error.retry_after == pytest.approx(3600, abs=120)


async def test_an_error_sent_with_status_200_is_not_an_empty_reply(fake):
    fake.script = lambda body: Fault(200, raw='{"error": {"message": "Busy", "code": 429}}')
    assert type(await failure(fake.model())) is RateLimitError


async def test_a_refused_connection_says_so(fake, adapter):
    with socket.socket() as unused:  # bound, so that nobody else has the port, and not listening
        unused.bind(("127.0.0.1", 0))
        fake.url = f"http://127.0.0.1:{unused.getsockname()[1]}/v1"
        error = await failure(fake.model(adapter))
    assert type(error) is UnavailableError and "could not be reached" in str(error)
    assert (error.status, partial_result(error).usage.requests) == (None, 3)


@pytest.mark.parametrize("adapter", ["litellm-openai", "anthropic"])
@pytest.mark.parametrize("fault", ["setting", "password"])
async def test_a_request_that_cannot_be_sent_is_not_retried(fake, adapter, fault):
    if fault == "password":
        fake.url = fake.url.replace("//", "//me:password@")
    settings = {"top_k": object()} if fault == "setting" else {}
    error = await failure(fake.model(adapter, settings=settings))
    assert type(error) is ModelError and "could not be sent" in str(error)
    assert (fake.count, partial_result(error).usage.requests) == (0, 1)


async def test_a_missing_key_is_not_retried(fake, adapter, monkeypatch):
    for name in "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OPENAI_BASE_URL", fake.url)
    monkeypatch.setenv("ANTHROPIC_API_BASE", fake.url.removesuffix("/v1"))
    hosted = {
        "openai": OpenAIModel("gpt-4o"),
        "litellm-openai": LiteLLMModel("openai/gpt-4o"),
        "anthropic": "anthropic/claude-sonnet-4-5",
    }
    error = await failure(hosted[adapter])
    assert type(error) is AuthenticationError and "api_key=" in str(error)
    assert fake.count == 0


async def test_the_users_own_server_needs_no_key(fake, adapter, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    result = await LLMAgent(model=fake.model(adapter, api_key=None)).call("Hi")
    assert result.output == "Hello there."


async def test_the_key_for_openai_is_not_sent_to_a_server_named_in_code(fake, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_BASE_URL", fake.url)
    await LLMAgent(model=OpenAIModel("local", base_url=fake.url)).call("Hi")
    await LLMAgent(model=OpenAIModel("gpt-4o")).call("Hi")
    assert [KEY in headers["authorization"] for headers in fake.headers] == [False, True]


async def test_a_key_that_the_provider_repeats_reaches_no_error_or_log(fake, adapter, caplog):
    caplog.set_level("DEBUG")
    fake.script = [Fault(500, f"Failed for {KEY}"), Fault(401, f"\x1b[31mBad key {KEY}!")]
    model = fake.model(adapter)
    error = await failure(model)
    assert "Bad key [hidden]!" in str(error) and "\x1b" not in str(error)
    assert error.__cause__ is None and error.__context__ is None
    assert "Failed for [hidden]" in caplog.text
    assert KEY not in f"{traceback.format_exception(error)} {vars(error)} {model!r} {caplog.text}"


@pytest.mark.steady_clock
async def test_a_silent_provider_times_out_and_is_hung_up_on(fake, adapter, listener):
    model = fake.model(adapter, attempts=1)
    await LLMAgent(model=model).call("Warm up.", on_event=listener)
    fake.script, model.timeout = [HANG], 0.2
    error = await failure(model, listener)
    assert type(error) is UnavailableError and "timeout=" in str(error)
    assert partial_result(error).usage.estimated
    await fake.until(lambda: fake.in_flight == 0)


async def test_a_reply_of_reasoning_alone_gets_one_correction(fake, adapter, listener):
    fake.script = [Say(thinking="Let me think."), "42"]
    result = await LLMAgent(model=fake.model(adapter)).call("Hi", on_event=listener)
    assert (result.output, fake.count) == ("42", 2)


async def test_endless_empty_replies_are_an_error(fake, adapter):
    fake.script = lambda body: ""
    assert type(await failure(fake.model(adapter))) is EmptyReplyError


async def test_a_truncated_tool_call_is_paid_for_once_and_never_runs(fake, adapter, listener):
    ran = []

    def remove(path: str = "/") -> None:
        ran.append(path)

    fake.script = lambda body: Say(calls=[("remove", '{"path": "/tm')], finish="length")
    error = await failure([fake.model(adapter)] * 2, listener, tools=[remove])
    assert type(error) is TruncatedReplyError and "truncated" in str(error)
    assert (ran, fake.count, partial_result(error).usage.total_tokens) == ([], 1, 15)


async def test_a_name_without_a_provider_shows_the_fix(fake):
    with pytest.raises(ConfigError, match="'openai/llama3'"):
        await LLMAgent(model=LiteLLMModel("llama3", api_base=fake.url)).call("Hi")
