"""A resume that skips part of a function's work leaves the conversations as they were."""

import re

import anyio
import pytest

from loopwright import (
    CycleFlow,
    Guard,
    LLMAgent,
    Paused,
    SequentialFlow,
    as_agent,
    ask,
    current_call,
)
from loopwright.testing import ScriptedModel
from tests.support.journals import contents

pytestmark = pytest.mark.anyio
CARD = "4111111111111111"


def hide(text):
    return re.sub(r"\d{16}", "[card]", text)


def counter(name):
    """Return an agent that says how many messages it was sent."""
    return LLMAgent(name=name, model=ScriptedModel(lambda request: str(len(request.messages))))


def skipped(kind, agent, work):
    """Return a flow that calls the agent and then `work`, and that a resume does not run again."""

    async def fetch(_):
        await work()
        return CARD

    if kind == "guard":
        return Guard(agent >> fetch, output=hide)
    if kind == "loop":  # which saves itself after each cycle, for the guard's sake
        return CycleFlow([agent, fetch, Guard(str.upper, input=hide)], cycles=3)

    async def once(message):
        await agent.call(message)
        return hide(await fetch(None))

    return as_agent(once, at_most_once=True)


async def plain_and_resumed(build, run, has_memory):
    def options(name):
        return {"memory": run["store"].memory(name)} if has_memory else {}

    plain = await build().call("x", human=str, **options("plain"))
    with pytest.raises(Paused):
        await build().call("x", **run, **options("stored"))
    waiting = await contents(run["store"])
    resumed = await build().call("x", human=str, **run, **options("stored"))
    return plain.output, resumed.output, waiting


@pytest.mark.parametrize("kind", ["guard", "loop", "at most once"])
async def test_the_next_user_does_not_hear_the_ones_whose_calls_were_skipped(kind, run):
    def build():
        agent = counter("agent")
        first = skipped(kind, agent, anyio.lowlevel.checkpoint)

        async def serve(_):
            await first.call("for Ann")
            await first.call("for Bob")
            await ask("Go on?")
            return (await agent.call("for Cyd")).output

        return as_agent(serve)

    plain, resumed, waiting = await plain_and_resumed(build, run, has_memory=False)
    assert plain == resumed == "1"
    assert kind != "guard" or CARD not in waiting


@pytest.mark.parametrize("kind", ["guard", "loop"])
@pytest.mark.parametrize("beside", ["another agent", "the same agent", "that, first"])
async def test_the_turns_of_a_task_beside_it_are_neither_doubled_nor_lost(kind, beside, run):
    def build():
        mine = counter("mine")
        other = counter("other") if beside == "another agent" else mine
        has_begun, has_spoken = anyio.Event(), anyio.Event()

        async def let_it_speak():
            has_begun.set()
            await has_spoken.wait()

        async def speak():
            if is_first_run and beside != "that, first":
                await has_begun.wait()
            await other.call("a")
            has_spoken.set()

        async def serve(message):
            nonlocal is_first_run
            is_first_run = not current_call().replaying
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(speak)
                if is_first_run and beside == "that, first":
                    await has_spoken.wait()
                await skipped(kind, mine, let_it_speak).call(message)
            await ask("Go on?")
            return [(await agent.call("c")).output for agent in (mine, other)]

        is_first_run = True
        return as_agent(serve)

    plain, resumed, waiting = await plain_and_resumed(build, run, has_memory=True)
    assert plain == resumed
    assert (kind, beside) != ("guard", "another agent") or CARD not in waiting


async def test_a_skipped_step_does_not_take_over_the_conversation_of_another_context(run):
    def build():
        agent = counter("agent")

        async def for_ann(message):
            return (await agent.call(message, context="ann")).output

        once = skipped("at most once", agent, anyio.lowlevel.checkpoint)
        return as_agent(for_ann) >> once >> ask >> agent

    plain, resumed, _ = await plain_and_resumed(build, run, has_memory=False)
    assert plain == resumed == "3"


@pytest.mark.parametrize(
    ("steps", "last", "heard"),
    [
        ([["Bob"]], "Ann", "1"),
        ([["Bob"]], "Bob", "3"),
        ([["Ann"], ["Ann"]], "Ann", "7"),
        ([["Bob", "Ann"]], "Ann", "3"),
    ],
)
async def test_a_skipped_step_leaves_a_conversation_with_its_context(steps, last, heard, run):
    def build():
        agent = counter("agent")

        def speak_for(user):
            async def speak(message):
                return (await agent.call(message, context=f"user {user}")).output

            return as_agent(speak)

        def once(users):
            flow = SequentialFlow(list(map(speak_for, users)))

            async def step(message):
                return (await flow.call(message)).output

            return as_agent(step, at_most_once=True)

        return SequentialFlow([speak_for("Ann"), *map(once, steps), ask, speak_for(last)])

    plain, resumed, waiting = await plain_and_resumed(build, run, has_memory=False)
    assert plain == resumed == heard
    assert "user Ann" not in waiting and "user Bob" not in waiting
