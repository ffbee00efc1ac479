"""Neither a pause nor a worker that has lost its run changes what a memory ends up with."""

from contextlib import suppress

import anyio
import pytest

from loopwright import Fallback, LLMAgent, Memory, OwnershipError, Paused, Race, as_agent, ask
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from tests.support.conversations import recite

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("empty_store_file")]


async def said(memory):
    return [entry.message.text for entry in await memory.transcript()]


async def review(draft: str) -> str:
    if not await ask("Good?", bool):
        raise ValueError("rejected")
    return draft


async def spare(_: str) -> str:
    return "spare" if await ask("Use the spare?", bool) else ""


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.parametrize("kind", [Fallback, Race])
async def test_a_loser_that_had_paused_leaves_no_turns(store, kind, is_stored):
    memory = store.memory("ann") if is_stored else Memory()
    agent = LLMAgent(name="first", model=ScriptedModel(recite))
    await agent.call("before", memory=memory)
    flow, options = kind([agent >> review, spare]), {"store": store, "memory": memory}
    with pytest.raises(Paused) as pause:
        await flow.call("draft", run_id="job", **options)
    assert "draft" in await said(memory)
    answers = {question.id: question.text != "Good?" for question in pause.value.questions}
    try:
        await flow.resume("job", answers=answers, **options)
    except Paused as again:
        assert "draft" not in await said(memory)
        await flow.resume("job", answers={again.questions[0].id: True}, **options)
    assert await said(memory) == ["before", "before"]


@pytest.mark.parametrize(
    ("has_memory", "messages", "expected"),
    [(True, "a", "a z"), (False, "a", "a z"), (True, "ab", "a b z"), (False, "ab", "z")],
)
async def test_a_step_that_a_resume_skips_leaves_the_same_turns(
    store, has_memory, messages, expected
):
    agent = LLMAgent(name="chat", model=ScriptedModel(recite))

    @as_agent(at_most_once=True)
    async def once(_: str) -> str:
        for message in messages:
            await agent.call(message)
        return "z"

    flow, memory = once >> review >> agent, store.memory("ann") if has_memory else None
    assert (
        await flow.call("", human=lambda _: True, memory=Memory() if memory else None)
    ).output == expected
    with pytest.raises(Paused):
        await flow.call("", store=store, run_id="job", memory=memory)
    assert (await flow.resume("job", store=store, human=lambda _: True)).output == expected
    if memory:
        assert (await said(memory))[::2] == expected.split()


@pytest.mark.parametrize("is_elsewhere", [False, True])
async def test_a_worker_that_was_replaced_brings_back_nothing(store, tmp_path, is_elsewhere):
    async def refund() -> str:
        await store.release(await store.claim("job", force=True), "cancelled")
        await store.delete("job")
        memory.clear()
        await memory.save()
        scope.cancel()  # before any write to the journal has told it so
        await anyio.sleep_forever()

    agent = LLMAgent(name="desk", model=ScriptedModel([tool_call("refund")]), tools=[refund])
    async with SQLiteStore(tmp_path / "other.db") as other:
        memory = (other if is_elsewhere else store).memory("ann")
        with anyio.CancelScope() as scope, suppress(OwnershipError):
            await agent.call("My card is 4111.", store=store, run_id="job", memory=memory)
        assert await said(memory) == []
