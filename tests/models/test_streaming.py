"""Streams that finish, break, or are left."""

import asyncio
import gc
import random
import sys

import anyio
import pytest

from loopwright import ConfigError, LLMAgent, Message, SequentialFlow, partial_result
from loopwright.models import FilteredError, Request, UnavailableError, litellm_setup
from tests.support.provider import ADAPTERS, HANG, Fault, Say
from tests.support.wire import shown

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]


async def test_text_arrives_before_the_reply_has_ended(fake, adapter):
    fake.script, pieces = [Say("One two three", after=1)], []
    flow = SequentialFlow([LLMAgent(name="writer", model=fake.model(adapter))], name="flow")
    async with flow.stream("Hi") as run:
        async for event in run:
            if event.type == "text_delta":
                pieces.append((event.path, event.text))
                fake.release()
        assert (await run.result()).output == "One two three"
    assert pieces == [("flow/writer", word) for word in ("One", " two", " three")]


@pytest.mark.parametrize("then", ["drop", "end", "done", "error"])
@pytest.mark.parametrize("after", [0, 2])
async def test_a_cut_stream_is_never_a_success(fake, adapter, after, then):
    fake.script = [Say("Half of an answer", after=after, then=then)]
    with pytest.raises(UnavailableError, match="broke off" if after else None) as caught:
        await LLMAgent(model=fake.model(adapter, attempts=1)).call("Hi", on_event=lambda e: None)
    assert not after or partial_result(caught.value).usage.estimated


@pytest.mark.parametrize("then", ["end", "done"])
async def test_a_finish_that_litellm_makes_up_is_not_believed(fake, then):
    fake.script = [Say("Half of an answer", after=2, then=then), "A whole answer"]
    agent = LLMAgent(model=fake.model("litellm-openai", "hosted_vllm/local"))
    assert (await agent.call("Hi", on_event=lambda event: None)).output == "A whole answer"


@pytest.mark.parametrize(
    ("adapter", "name"),
    [*((adapter, None) for adapter in ADAPTERS), ("litellm-openai", "hosted_vllm/local")],
)
async def test_a_streamed_refusal_is_not_an_empty_reply(fake, adapter, name):
    fake.script = [Say("I will not.", finish="refusal")]
    with pytest.raises(FilteredError, match=r"It said: 'I will not\.'") as caught:
        await LLMAgent(model=fake.model(adapter, name)).call("Hi", on_event=lambda event: None)
    assert partial_result(caught.value).usage.total_tokens == 15


async def test_pieces_of_a_tool_call_keep_a_stream_from_timing_out(fake, adapter):
    signs = []

    async def on_text(text):
        signs.append(text)
        fake.release()

    fake.script = [Say(calls=[("add", {"a": 1})], after=1)]
    reply = await fake.model(adapter).complete(Request([Message.user("Hi")], on_text=on_text))
    assert set(signs) == {""} and reply.message.tool_calls[0].args == {"a": 1}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_stream_is_read_when_litellms_internals_have_moved(fake, monkeypatch):
    model = fake.model("litellm-openai", attempts=1)
    await model.prepare()
    litellm = sys.modules["litellm"]
    complete = litellm.acompletion

    class Bare:
        """Only what litellm documents of a stream."""

        def __init__(self, stream):
            self.aclose, self.next = stream.aclose, stream.__anext__

        def __aiter__(self):
            return self

        def __anext__(self):
            return self.next()

    async def bare(**arguments):
        response = await complete(**arguments)
        return Bare(response) if arguments["stream"] else response

    monkeypatch.setattr(litellm, "acompletion", bare)
    result = await LLMAgent(model=model).call("Hi", on_event=lambda event: None)
    assert result.output == "Hello there."
    assert [bool(body.get("stream")) for body in fake.requests] == [True, False]


async def test_a_stream_with_no_events_is_retried(fake, adapter):
    fake.script = [Fault(200, raw=""), "42"]
    result = await LLMAgent(model=fake.model(adapter)).call("Hi", on_event=lambda event: None)
    assert result.output == "42"
    assert fake.requests[0] == fake.requests[1]


async def test_a_retry_replaces_the_broken_attempt(fake, adapter):
    ran, events = [], []

    def shell(command: str) -> str:
        ran.append(command)
        return "ok"

    fake.script = [
        Say("First try.", [("shell", {"command": "rm -r /tmp/one"})], after=3, then="drop"),
        Say("Second try.", [("shell", {"command": "ls"})]),
        " Done.",
    ]
    agent = LLMAgent(model=fake.model(adapter), tools=[shell])
    result = await agent.call("Go.", on_event=events.append)
    assert (ran, shown(events)) == (["ls"], "Second try. Done.")
    assert result.usage.requests == 3 and result.usage.estimated


async def test_leaving_after_the_first_token_closes_the_connection(fake, adapter):
    fake.script = [Say("One two three", after=1)]
    async with LLMAgent(model=fake.model(adapter)).stream("Hi") as run:
        async for event in run:
            if event.type == "text_delta":
                break
    await fake.until(lambda: fake.hung_up == 1)


async def test_an_abort_hangs_up_and_counts_the_request_as_an_estimate(fake, adapter, listener):
    fake.script = [HANG]
    async with LLMAgent(model=fake.model(adapter)).start("Hi", on_event=listener) as run:
        await fake.until(lambda: fake.count == 1)
        run.abort()
        usage = (await run.result()).usage
    assert usage.requests == 1 and usage.estimated and usage.cost > 0
    await fake.until(lambda: fake.hung_up == 1)


# httpx, beneath older releases of the SDK, strands the generator over a request's own bytes.
@pytest.mark.filterwarnings("ignore:Async generator 'httpx._content.ByteStream")
async def test_a_cancellation_at_any_moment_leaves_no_warning_or_request(fake, adapter):
    fake.script = lambda body: Say("One two three", pace=0.001)
    agent, dice = LLMAgent(model=fake.model(adapter)), random.Random(1)
    await agent.call("Warm up.", on_event=lambda event: None)
    for _ in range(25):
        with anyio.move_on_after(dice.uniform(0, 0.015)):
            await agent.call("Hi", on_event=dice.choice([None, lambda event: None]))
    assert (await agent.call("Hi")).output == "One two three"
    await fake.until(lambda: fake.in_flight == 0)
    gc.collect()  # which is when abandoned sockets and coroutines warn


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("reader_is_stuck", [False, True])
async def test_task_cancel_hangs_up_and_leaves_no_task(fake, adapter, reader_is_stuck):
    fake.script, reading = [Say("One two three", after=1)], anyio.Event()

    async def read(event):
        if event.type == "text_delta":
            reading.set()
            await fake.until(lambda: fake.hung_up or not reader_is_stuck)

    before = asyncio.all_tasks()
    task = asyncio.create_task(LLMAgent(model=fake.model(adapter)).call("Hi", on_event=read))
    await reading.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert asyncio.all_tasks() <= before
    await fake.until(lambda: fake.hung_up == 1)


def test_a_litellm_whose_finish_reasons_cannot_be_watched_is_refused(fake, monkeypatch):
    litellm_setup.load()
    helpers = "litellm.litellm_core_utils.core_helpers"
    monkeypatch.setattr(f"{helpers}.map_finish_reason", lambda finish_reason: "stop")
    monkeypatch.setattr(f"{helpers}._FINISH_REASON_MAP", {})
    first_time = litellm_setup._record_finish_reasons.__wrapped__
    monkeypatch.setattr(litellm_setup, "_record_finish_reasons", first_time)
    with pytest.raises(ConfigError, match="a broken reply could pass"):
        LLMAgent(model=fake.model("litellm-openai")).call_sync("Hi")
    assert fake.count == 0
