"""The agent through real litellm, against a server that refuses what providers refuse."""

import json

import anyio
import pytest

from loopwright import (
    LLMAgent,
    Memory,
    Paused,
    Retrying,
    State,
    TextDelta,
    ToolReturned,
    ask_first,
)
from loopwright.models import TruncatedReplyError
from loopwright.stores import SQLiteStore
from tests.support.conversations import read_page, results, texts
from tests.support.provider import OVERFLOW, Provider, Say

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.pairwise("anyio_backend"),
    pytest.mark.parametrize("adapter", ["litellm-openai", "anthropic"]),
]


@pytest.fixture
def fake():
    with Provider([]) as provider:
        yield provider
    assert provider.rejected == []


@pytest.fixture
def ran():
    return []


@pytest.fixture
def agent(fake, adapter, ran):
    async def note(text: str = ""):
        ran.append(text)

    async def hang():
        await anyio.sleep_forever()

    def build(*script, **options):
        fake.script = list(script)
        return LLMAgent(model=fake.model(adapter), tools=[note, hang, read_page], **options)

    return build


async def test_broken_arguments_never_run_and_never_go_back(agent, fake, ran):
    bot = agent(Say(calls=[("note", '{"text": "a"')]), "Sorry.")
    [result] = results(await bot.call("Go.", on_event=lambda event: None))  # raw only in a stream
    assert ("not a valid JSON object" in result.text, ran, fake.count) == (True, [], 2)


async def test_a_cancelled_batch_can_be_continued(agent):
    bot, memory = agent(Say(calls=[("note", {}), ("hang", {})]), "Hello again."), Memory()
    async with bot.stream("Go.", memory=memory) as run:
        async for event in run:
            if isinstance(event, ToolReturned):
                break
    result = await bot.call("And now?", memory=memory)
    assert [(m.is_error, "cancelled" in m.text) for m in results(result)] == [(0, 0), (1, 1)]
    assert result.output == "Hello again."


async def test_an_aborted_stream_can_be_continued(agent, fake):
    step = Say(calls=[("note", {})])
    bot, memory = agent(step, step, Say("Half a reply", after=1), "Whole."), Memory()
    async with bot.stream("Go.", memory=memory) as run:
        async for event in run:
            if isinstance(event, TextDelta):
                run.abort()
        aborted = await run.result()
    await fake.until(lambda: fake.hung_up == 1)
    assert (aborted.output, aborted.usage.requests, len(aborted.state.messages)) == (None, 3, 5)
    assert (await bot.call("Go on.", memory=memory)).output == "Whole."
    assert "Half" not in json.dumps(fake.requests[-1])


@pytest.mark.parametrize("listener", [None, lambda event: None], ids=["whole", "streamed"])
async def test_reasoning_goes_back_unchanged_after_a_resume(agent, fake, tmp_path, listener):
    bot = agent(Say(calls=[("note", {})], thinking="Let me see."), "Ok", permissions=ask_first("*"))
    async with SQLiteStore(tmp_path / "runs.db") as store:
        with pytest.raises(Paused) as paused:
            await bot.call("Go.", store=store, run_id="r", on_event=listener)
        await bot.resume("r", store=store, answers={paused.value.questions[0].id: True})
    assert "Let me see." in json.dumps(fake.requests[1])


async def test_a_reply_of_reasoning_alone_gets_one_corrective_prompt(agent):
    result = await agent(Say(thinking="Hm."), "42").call("Go.")
    assert [m.role for m in result.state.messages] == ["user", "assistant", "notice", "assistant"]
    assert result.output == "42"


async def test_a_truncated_call_runs_nothing_and_is_not_sent_again(agent, fake, ran):
    with pytest.raises(TruncatedReplyError):
        await agent(Say(calls=[("note", {"text": "a"})], finish="length")).call("Go.")
    assert (ran, fake.count) == ([], 1)


async def test_a_stream_that_drops_inside_arguments_runs_only_the_retry(agent, ran):
    dropped = Say(calls=[("note", {"text": "first"})], after=1, then="drop")
    events = []
    bot = agent(dropped, Say(calls=[("note", {"text": "second"})]), "Ok")
    await bot.call("Go.", on_event=events.append)
    assert (ran, sum(isinstance(event, Retrying) for event in events)) == (["second"], 1)


async def test_a_compacted_conversation_is_accepted(agent):
    step = Say(calls=[("read_page", {"n": 1}), ("nothing", {})], thinking="Hm.")
    result = await agent(step, step, OVERFLOW, "The gist.", "Done.").call("Go.")
    assert (result.output, len(result.state.messages)) == ("Done.", 6)


async def test_interleaved_calls_send_only_their_own_words(fake, adapter):
    async def echo(state: State):
        return state.messages[0].text

    fake.script = lambda body: "Ok" if len(body["messages"]) > 1 else Say(calls=[("echo", {})])
    bot, echoed = LLMAgent(model=fake.model(adapter), tools=[echo]), {}

    async def serve(marker):
        echoed[marker] = texts(results(await bot.call(marker)))

    markers = [f"<marker{n}>" for n in range(10)]
    async with anyio.create_task_group() as tasks:
        for marker in markers:
            tasks.start_soon(serve, marker)
    assert echoed == {marker: [marker] for marker in markers}
    assert {sum(m in json.dumps(body) for m in markers) for body in fake.requests} == {1}
