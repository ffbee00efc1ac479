import math

import anyio
import pytest

from loopwright import (
    ConfigError,
    LLMAgent,
    LoopwrightError,
    Memory,
    Message,
    State,
    StoppedByFinish,
    StoppedByLimit,
    StoppedByUntil,
    compact_if_full,
    default_loop,
    loop,
    partial_result,
    waiting_for_user,
)
from loopwright.testing import ScriptedModel, tool_call
from tests.support.conversations import assert_valid, results, scripted, texts

pytestmark = pytest.mark.anyio


async def ping():
    return "pong"


def pinger(**options):
    return LLMAgent(model=ScriptedModel(lambda _: tool_call("ping")), tools=[ping], **options)


def never(state):
    return False


async def test_the_limit_stops_without_raising():
    result = await pinger().call("Go.")
    assert (result.output, result.completed, result.stopped) == (None, False, StoppedByLimit(50))
    assert (result.state.turn, result.usage.requests) == (50, 50)


async def test_a_copy_of_the_default_loop_behaves_like_it_and_may_answer_in_its_last_turn():
    @loop(until=waiting_for_user, limit=2)
    async def copied(agent, state):
        await compact_if_full(agent, state)
        await agent.think(state)
        if state.pending_calls:
            await agent.use_tools(state)

    ours, theirs = [
        await scripted(tool_call("ping"), "Done.", tools=[ping], loop=each).call("Go.")
        for each in (default_loop, copied)
    ]
    assert (theirs.state.messages, theirs.stopped) == (ours.state.messages, ours.stopped)
    assert theirs.completed


async def test_the_condition_that_was_met_is_named():
    async def has_pong(state):
        return state.messages[-1].text == "pong"

    result = await pinger(loop=loop(until=[never, has_pong], limit=9)(default_loop.turn)).call("Go")
    assert (result.stopped, result.completed) == (StoppedByUntil("has_pong"), False)


async def test_a_message_after_the_reply_keeps_the_loop_going_and_the_answer_is_kept():
    @loop(until=waiting_for_user, limit=2)
    async def doubt(agent, state):
        await agent.think(state)
        state.add_message(Message.user("Sure?"))

    result = await scripted("One", "Two", loop=doubt).call("Go.")
    assert texts(result.state.messages) == ["Go.", "One", "Sure?", "Two", "Sure?"]
    assert (result.output, result.completed) == ("Two", False)


async def test_nothing_comes_between_a_call_and_its_result():
    @loop(until=never, limit=3)
    async def careless(agent, state):
        await agent.think(state)
        state.add_message(Message.notice("Hurry."))
        if state.turn == 2:
            assert texts(await agent.use_tools(state)) == ["pong"]

    result = await pinger(loop=careless).call("Go.")
    assert_valid(result.state.messages)
    assert texts(results(result)) == ["This call was not run.", "pong", "This call was not run."]
    assert texts(result.state.messages).count("Hurry.") == 3


async def test_a_nested_loop_ends_only_itself_and_finish_ends_all():
    seen = []

    @loop(until=never, limit=2)
    async def inner(agent, state):
        await default_loop.turn(agent, state)
        if len(state.messages) > 10:
            state.finish("Enough.")

    @loop(until=never, limit=9)
    async def outer(agent, state):
        await inner(agent, state)
        seen.append((state.turn, state.stopped))

    result = await pinger(loop=outer).call("Go.")
    finish = StoppedByFinish("Enough.")
    assert seen == [(1, StoppedByLimit(2)), (2, StoppedByLimit(2)), (3, finish)]
    assert (result.output, result.stopped, len(result.steps)) == ("Enough.", finish, 5)


async def test_another_agent_can_take_a_turn():
    planner = scripted("A plan.", system_prompt="Plan.")

    async def plan_first(agent, state):
        await planner.think(state)
        state.add_message(Message.notice("Do it."))
        await default_loop(agent, state)

    result = await scripted("Done.", loop=plan_first).call("Go.")
    assert texts(result.state.messages) == ["Go.", "A plan.", "Do it.", "Done."]
    assert result.usage.requests == 2


async def test_an_endless_loop_that_never_waits_can_be_cancelled():
    @loop(until=never, limit=math.inf)
    async def spin(agent, state): ...

    with anyio.move_on_after(0.01) as scope:
        await scripted(loop=spin).call("Go.")
    assert scope.cancelled_caught


async def test_a_long_loop_keeps_only_its_latest_steps():
    result = await pinger(loop=loop(until=never, limit=1200)(default_loop.turn)).call("Go.")
    assert len(result.steps) <= 1100
    assert len(result.state.messages) == 2401


async def test_state_refuses_what_would_spoil_the_conversation():
    async def forge(agent, state):
        state.add_message(Message("tool", "made up"))

    with pytest.raises(ConfigError, match=r"Message\.user"):
        await scripted(loop=forge).call("Go.")
    with pytest.raises(LoopwrightError, match="has ended"):
        (await scripted("Ok").call("Go.")).state.add_message(Message.user("More"))


async def turn(agent, state): ...
async def short_turn(state): ...


@pytest.mark.parametrize(
    ("build", "fix"),
    [
        (lambda: loop(turn), "both until= and limit="),
        (lambda: loop(limit=3), "both until= and limit="),
        (lambda: loop(until=never), "both until= and limit="),
        (lambda: loop(until=[], limit=3), "both until= and limit="),
        (lambda: loop(until=True, limit=3), "until must be a function"),
        (lambda: loop(until=never, limit=0), "whole number"),
        (lambda: loop(until=never, limit=3)(lambda agent, state: None), "async def"),
        (lambda: loop(until=never, limit=3)(short_turn), r"short_turn\(agent, state\)"),
    ],
)
def test_a_wrong_loop_is_refused(build, fix):
    with pytest.raises(ConfigError, match=fix):
        build()


@pytest.mark.parametrize("block", ["think", "use_tools"])
async def test_a_second_block_at_once_is_refused(block):
    ran, other = [], scripted("Never.")

    async def meddle(state: State):
        ran.append(1)
        await getattr(other, block)(state)

    agent = scripted(tool_call("meddle"), "Done.", tools=[meddle])
    with pytest.raises(LoopwrightError, match=f"{block} was called while use_tools") as info:
        await agent.call("Go.")
    assert ran == [1]
    assert_valid(partial_result(info.value).state.messages)


async def test_a_message_added_while_the_model_thinks_gets_its_own_reply():
    states = []

    def script(request):
        if len(request.messages) == 1:
            states[0].add_message(Message.user("And another thing."))
        return f"On: {request.messages[-1].text}"

    async def steered(agent, state):
        states.append(state)
        await default_loop(agent, state)

    result = await LLMAgent(model=ScriptedModel(script), loop=steered).call("Go.")
    said = ["Go.", "On: Go.", "And another thing.", "On: And another thing."]
    assert texts(result.state.messages) == said


async def test_a_block_that_outlives_its_call_cannot_spoil_the_next():
    started, release = anyio.Event(), anyio.Event()

    async def slow():
        started.set()
        await release.wait()

    async def careless(agent, state):
        if (await agent.think(state)).tool_calls:
            tasks.start_soon(agent.use_tools, state)
            await started.wait()

    agent, memory = scripted(tool_call("slow"), "Done.", tools=[slow], loop=careless), Memory()
    async with anyio.create_task_group() as tasks:
        first = await agent.call("Go.", memory=memory)
        release.set()
    second = await agent.call("Go on.", memory=memory)
    assert second.state.messages[:3] == first.state.messages
    assert_valid(second.state.messages)
