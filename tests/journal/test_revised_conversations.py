"""A finished run that is resumed to do more, after its turns have gone into a memory."""

import pytest

from loopwright import Budget, CycleFlow, LLMAgent, MapFlow, Memory, Message, loop, waiting_for_user
from loopwright.testing import ScriptedModel, tool_call
from tests.support.conversations import assert_valid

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
    assert asked == ["Hello", "Meanwhile", "re user", "re user"]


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
