"""A finished run that is resumed to do more, after its turns have gone into a memory."""

import pytest

from loopwright import (
    Budget,
    CycleFlow,
    LLMAgent,
    MapFlow,
    Memory,
    Message,
    as_agent,
    loop,
    waiting_for_user,
)
from loopwright.testing import ScriptedModel, tool_call
from tests.support.conversations import assert_valid, is_summary

pytestmark = pytest.mark.anyio


def look_up(word: str) -> str:
    return word


def reply(request):
    last = request.messages[-1]
    return tool_call("look_up", word="b") if "b fetch" in last.text else f"re {last.role}"


@pytest.fixture
def agent():
    return LLMAgent(name="chat", model=ScriptedModel(reply), tools=[look_up])


async def said(memory):
    await memory.load()
    assert_valid(memory["chat"])
    return [message.role[0] for message in memory["chat"]]


@pytest.mark.parametrize("stored", [True, False])
@pytest.mark.parametrize(("since", "expected"), [(False, "uauata"), (True, "uauauauata")])
async def test_changed_turns_go_in_whole(agent, run, store, steps, stored, since, expected):
    memory = store.memory("user") if stored else Memory()
    flow, steps.down = MapFlow(steps("fetch"), errors="collect") >> str >> agent, {"fetch"}
    await agent.call("Hello", memory=memory)
    await flow.call(["b"], **run, memory=memory)
    if since:
        await agent.call("Meanwhile", memory=memory)
    steps.down = set()
    for _ in range(2):
        memory = memory if stored else Memory.from_json(memory.to_json())
        await flow.call(["b"], **run, memory=memory, retry_failed=True)
        assert await said(memory) == list(expected)


async def test_a_larger_budget_adds_only_the_new_turns(agent, run, store):
    memory, flow = store.memory("user"), CycleFlow([agent], cycles=3)
    await flow.call("Hello", **run, memory=memory, budget=Budget(requests=1))
    await agent.call("Meanwhile", memory=memory)
    await flow.call("Hello", **run, memory=memory, budget=Budget(requests=3))
    asked = [message.text for message in memory["chat"] if message.role == "user"]
    # The message that the budget left unanswered is said again, next to its reply.
    assert asked == ["Hello", "re user", "Meanwhile", "re user", "re user"]


async def test_a_replay_that_words_its_notices_anew_adds_nothing(run):
    memory, notices = Memory(), []

    @loop(until=waiting_for_user, limit=3)
    async def remind(agent, state):
        notices.append(f"Notice {len(notices)}")
        for notice in notices:
            state.add_message(Message.notice(notice))
        await agent.think(state)

    agent = LLMAgent(name="chat", model=ScriptedModel(["Hi"]), loop=remind)
    for _ in range(2):
        await agent.call("Hello", **run, memory=memory)
        assert [message.text for message in memory["chat"]] == ["Hello", "Notice 0", "Hi"]


async def test_a_half_finished_turn_is_repeated_whole_after_another(agent, run):
    memory, flow = Memory(), CycleFlow([agent, lambda _: "b fetch"], cycles=2)
    await flow.call("Hello", **run, memory=memory, budget=Budget(requests=2))
    await agent.call("Meanwhile", memory=memory)
    await flow.call("Hello", **run, memory=memory, budget=Budget(requests=3))
    assert await said(memory) == list("uauat" + "ua" + "uata")


async def test_turns_are_replaced_when_a_run_inside_was_retried(agent, run, store, steps):
    memory, steps.down = Memory(), {"fetch"}
    inner = MapFlow(steps("fetch"), errors="collect") >> str >> agent

    @as_agent
    async def outer(items):
        return await inner.call(items, run_id="inner", retry_failed=True)

    await outer.call(["b"], **run, memory=memory)
    steps.down = set()
    await outer.call(["b"], **run, memory=memory)
    assert await said(memory) == list("uata")


async def test_a_summary_is_never_taken_out(run, store, steps):
    memory, steps.down = store.memory("user"), {"fetch"}

    def chat(**options):
        model = ScriptedModel(lambda r: "The gist." if is_summary(r) else "Noted.", **options)
        return LLMAgent(name="chat", model=model)

    for _ in range(12):
        await chat(context_window=100_000).call("word " * 100, memory=memory)
    flow = MapFlow(steps("fetch"), errors="collect") >> str >> chat(context_window=2000)
    await flow.call(["b"], **run, memory=memory)
    compacted = memory["chat"]
    assert any("The gist." in message.text for message in compacted)
    await flow.call(["b"], **run, memory=memory)
    assert memory["chat"] == compacted
    steps.down = set()
    await flow.call(["b"], **run, memory=memory, retry_failed=True)
    assert memory["chat"][: len(compacted)] == compacted
    assert "b fetch" in memory["chat"][-2].text
