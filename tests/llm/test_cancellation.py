import random

import anyio
import pytest

from loopwright import (
    ConfigError,
    Deny,
    LLMAgent,
    Memory,
    Message,
    ModelError,
    State,
    StoppedByAbort,
    TextDelta,
    ToolCall,
    ToolError,
    ask_first,
    tool,
)
from loopwright.models import ContextOverflowError
from loopwright.testing import ScriptedModel, tool_call
from tests.support.cancelling import every_cancellation, no_task_left
from tests.support.conversations import assert_valid, is_summary, scripted, texts

pytestmark = pytest.mark.anyio


@every_cancellation
async def test_cancelling_reaches_the_tool_of_an_agent_called_as_a_tool(cancel):
    ready, cleaned, memory = anyio.Event(), [], Memory()

    async def hang():
        try:
            ready.set()
            await anyio.sleep_forever()
        finally:
            cleaned.append(True)

    inner = scripted(tool_call("hang"), name="inner", tools=[hang])
    outer = scripted(tool_call("inner", message="Go."), name="outer", tools=[inner])
    async with no_task_left():
        await cancel(outer >> str, "Go.", ready, memory=memory)
    assert cleaned == [True]
    assert "cancelled before it finished" in memory["outer"][-1].text


@every_cancellation
async def test_cancelling_waits_for_an_at_most_once_tool_and_keeps_its_result(cancel):
    ready, memory = anyio.Event(), Memory()

    @tool(at_most_once=True)
    async def pay():
        ready.set()
        await anyio.wait_all_tasks_blocked()
        return "Paid."

    await cancel(scripted(tool_call("pay"), tools=[pay]), "Go.", ready, memory=memory)
    assert texts(memory["llm"]) == ["Go.", "", "Paid."]


async def test_an_abort_keeps_the_finished_turns_and_not_the_half_written_one():
    async def script(request):
        if len(request.messages) < 5:
            return tool_call("ping")
        await request.on_text("Half a")
        return await anyio.sleep_forever()

    agent = LLMAgent(model=ScriptedModel(script), tools=[tool(lambda: "pong", name="ping")])
    async with agent.stream("Go.") as run:
        async for event in run:
            if isinstance(event, TextDelta):
                run.abort()
        result = await run.result()
    assert result.stopped == result.state.stopped == StoppedByAbort()
    assert (result.output, result.completed, result.usage.requests) == (None, False, 3)
    assert texts(result.state.messages) == ["Go.", "", "pong", "", "pong"]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.either_loop
async def test_any_mix_of_events_leaves_a_valid_conversation(seed):
    rng, memory, seen = random.Random(seed), Memory(), set()

    async def dawdle():
        for _ in range(rng.randrange(3)):
            if rng.random() < 0.02:
                seen.add("cancel")
                scope.cancel()
            await anyio.lowlevel.checkpoint()

    async def work(state: State):
        await dawdle()
        luck = rng.random()
        if luck < 0.2:
            state.add_message(Message.notice("Note."))
        elif luck < 0.25:
            state.finish("Early.")
        elif luck < 0.4:
            raise ToolError if luck < 0.35 else ValueError
        return "x" * rng.randrange(400)

    async def permission(call):
        await dawdle()
        return Deny("No.", stop=rng.random() < 0.3) if rng.random() < 0.1 else None

    async def script(request):
        assert_valid(request.messages)
        await dawdle()
        if is_summary(request):
            seen.add("summary")
            return "The gist."
        if rng.random() < 0.3:
            return rng.choice(["", "Done.", "Done.", ModelError(), ContextOverflowError()])
        calls = [*map(tool_call, ["work", "slow", "once", "?"]), ToolCall("work", malformed="{")]
        return rng.choices(calls, k=rng.randint(1, 4))

    agent = LLMAgent(
        model=ScriptedModel(script, context_window=1500),
        tools=[
            work,
            tool(work, name="slow", sequential=True),
            tool(work, name="once", at_most_once=True),
        ],
        permissions=[permission, ask_first("once")],
    )

    async def human(question):
        await dawdle()
        return rng.random() < 0.7

    async with no_task_left():
        for _ in range(40):
            with anyio.CancelScope() as scope:
                try:
                    await agent.call("Go.", memory=memory, human=human)
                except (ValueError, ModelError) as error:
                    assert not isinstance(error, ConfigError)
                    seen.add("failure")
            if "llm" in memory:
                assert_valid(memory["llm"])
    assert seen == {"cancel", "summary", "failure"}
