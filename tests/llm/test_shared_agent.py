"""With no memory, only a flow carries a conversation on. Calls that user code makes start clean."""

import anyio
import pytest

from loopwright import CycleFlow, Guard, LLMAgent, Memory, Retry, as_agent
from loopwright.datasets import run_rows
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel
from tests.support.conversations import recite

pytestmark = [pytest.mark.anyio, pytest.mark.pairwise("anyio_backend")]


@pytest.fixture
def model():
    return ScriptedModel(recite)


@pytest.fixture
def agent(model):
    return LLMAgent(name="parrot", model=model)


@pytest.fixture(params=["plain", "watched", "stored"])
def options(request, empty_store_file):
    with SQLiteStore(empty_store_file) as store:
        yield {"plain": {}, "watched": {"on_event": id}, "stored": {"store": store}}[request.param]


def heard(model):
    return [recite(request) for request in model.requests]


def say(text):
    return as_agent(lambda _: text, name="say", blocking=False)


def for_each(agent, *users):
    async def serve(_):
        return [(await agent.call(user)).output for user in users][-1]

    return as_agent(serve)


def guarded(agent):
    return Guard(agent, output=[str.strip])


@pytest.mark.parametrize("outer", [as_agent, Retry, guarded])
@pytest.mark.parametrize("inner", [as_agent, Retry, guarded])
async def test_a_function_that_serves_two_users_keeps_them_apart_in_every_round(
    agent, model, options, outer, inner
):
    await CycleFlow([outer(for_each(inner(agent), "ann", "bob"))], cycles=2).call("", **options)
    assert heard(model) == ["ann", "bob"] * 2


async def test_so_does_one_that_serves_them_at_once_or_through_another_function(agent, model):
    async def one(user):
        await agent.call(user)

    async def everyone(_):
        async with anyio.create_task_group() as tasks:
            for user in ("ann", "bob", "cy"):
                tasks.start_soon(as_agent(one).call, user)

    await CycleFlow([everyone], cycles=2).call("")
    assert sorted(heard(model)) == sorted(["ann", "bob", "cy"] * 2)


async def test_each_flow_that_a_function_calls_has_a_conversation_of_its_own(agent, model, options):
    await for_each(agent >> say("more") >> agent, "ann", "bob").call("", **options)
    assert heard(model) == ["ann", "ann more", "bob", "bob more"]


async def test_such_a_function_leaves_the_flows_conversation_as_it_was(agent, model):
    await (agent >> for_each(agent, "ann", "bob") >> say("end") >> agent).call("start")
    assert heard(model)[2:] == ["bob", "start end"]


async def test_rounds_carry_on_through_a_function_that_wraps_the_agent(agent, model, options):
    await CycleFlow([for_each(for_each(agent, "a"), "")], cycles=3).call("", **options)
    assert heard(model) == ["a", "a a", "a a a"]


@pytest.mark.parametrize("wrap", [as_agent, Retry, guarded])
async def test_a_wrapper_that_passes_another_context_starts_anew(agent, model, wrap):
    users = iter(["ann", "ann", "bob", "bob"])

    async def serve(_):
        user = next(users)
        return (await agent.call(user, context={"user": user})).output

    await CycleFlow([wrap(serve)], cycles=4).call("")
    assert heard(model) == ["ann", "ann ann", "bob", "bob bob"]


async def test_a_hook_that_calls_a_steps_agent_stays_out_of_its_conversation(agent, model):
    async def before(_):
        await agent.call("hook")

    await CycleFlow([say("a"), agent], cycles=2).hook(before_cycle=before).call("")
    assert heard(model) == ["hook", "a", "hook", "a a"]


async def test_under_a_memory_the_calls_share_its_conversation(agent, model):
    await for_each(agent, "a", "b").call("", memory=Memory())
    assert heard(model) == ["a", "a b"]


async def test_a_row_of_a_batch_has_no_memory_even_beneath_one(agent, model):
    async def batch(_):
        await agent.call("before")
        await run_rows(for_each(agent, "ann", "bob"), [{"text": "row"}], message="text")

    await as_agent(batch).call("", memory=Memory())
    assert heard(model) == ["before", "ann", "bob"]
