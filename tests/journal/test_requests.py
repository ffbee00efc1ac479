"""What a model was sent is kept, exactly and by reference."""

import pytest

from loopwright import CycleFlow, Guard, LLMAgent, MapFlow, Memory, Paused, ask_first
from loopwright.models import estimate
from loopwright.stores import read_run
from loopwright.testing import ScriptedModel, tool_call

pytestmark = pytest.mark.anyio
LONG = "word " * 200


def look_up(city: str) -> str:
    """Find the weather."""
    return LONG + city


def traveller(turns, **options):
    def reply(request):
        done = len(request.messages) // 2
        return tool_call("look_up", city=f"city {done}") if done < turns else "sunny"

    model = ScriptedModel(reply)
    return LLMAgent(name="agent", model=model, tools=[look_up], **options), model


def gist(requests):
    return [(each.system, list(each.messages), list(each.tools)) for each in requests]


async def size_of(store, run_id):
    return sum(len(row.body) for row in await store.read(run_id, limit=100_000))


async def test_a_stored_run_has_each_request_as_the_model_got_it(store, run):
    settings = {"temperature": 0.5, "extra_headers": {"authorization": "Bearer hunter2"}}
    agent, model = traveller(2, system_prompt="Be brief.", settings=settings)
    live = await MapFlow(agent, concurrency=1).call(["Oslo?", "Rome?"], **run)

    stored = await read_run("run", store=store)
    assert gist(stored.requests) == gist(model.requests)
    assert gist(live.steps[1].requests) == gist(model.requests[3:])
    assert stored.requests[3].path == live.steps[1].requests[0].path == "map/item 2/agent"
    assert stored.requests[5].settings == {"temperature": 0.5}
    assert not any("hunter2" in row.body for row in await store.read("run"))


async def test_a_request_that_failed_is_kept(store, run):
    agent = LLMAgent(model=ScriptedModel([RuntimeError("down")]))
    with pytest.raises(Exception, match="down"):
        await agent.call("hello", **run)
    [sent] = (await read_run("run", store=store)).requests
    assert [message.text for message in sent.messages] == ["hello"]


async def test_a_conversation_is_stored_once_however_often_its_run_pauses(store, run):
    agent, model = traveller(12, permissions=[ask_first("look_up")])
    answers = {}
    for _ in range(12):
        with pytest.raises(Paused) as paused:
            await agent.call("go", answers=answers, **run)
        answers = {paused.value.questions[0].id: True}
    await agent.call("go", answers=answers, **run)

    assert gist((await read_run("run", store=store)).requests) == gist(model.requests)
    rows = await store.read("run")
    assert sum(row.body.count(LONG) for row in rows if "#request" in row.key) == 12


async def test_a_chats_turn_is_flat_and_forgets_with_its_memory(store, monkeypatch):
    measured = []
    monkeypatch.setattr(estimate, "message_tokens", lambda each: measured.append(each) or 1)
    model = ScriptedModel(lambda _: LONG)
    chat, memory = LLMAgent(name="chat", model=model), store.memory("ann")
    for turn in range(30):
        measured.clear()
        await chat.call(f"secret {turn:02}", memory=memory, store=store, run_id=f"turn {turn}")

    assert len(measured) <= 4
    assert await size_of(store, "turn 29") < await size_of(store, "turn 1") + 50
    assert gist((await read_run("turn 20", store=store)).requests) == gist(model.requests[20:21])
    memory.clear()
    await memory.save()
    [sent] = (await read_run("turn 20", store=store)).requests
    assert [each.text for each in sent.messages if "secret" in each.text] == ["secret 20"]


async def test_a_memory_in_the_process_is_part_of_the_request(store, run):
    model, memory = ScriptedModel(lambda _: "ok"), Memory()
    chat = LLMAgent(name="chat", model=model)
    await chat.call("first", memory=memory)
    await CycleFlow([chat], cycles=2).call("second", memory=memory, **run)
    assert gist((await read_run("run", store=store)).requests) == gist(model.requests[1:])


async def test_nothing_is_kept_of_what_a_guard_withholds(store, run):
    agent, _ = traveller(1)
    live = await Guard(agent, output=[str.upper]).call("go", **run)
    stored = await read_run("run", store=store)
    assert stored.requests == []
    for _, call in [*live.walk(), *stored.result.walk()]:
        assert (call.requests, call.arguments) == ((), None)


async def test_a_tools_arguments_are_on_its_result(store, run):
    live = await traveller(2)[0].call("go", **run)
    for result in (live, (await read_run("run", store=store)).result):
        assert [step.arguments for step in result.steps] == [{"city": "city 0"}, {"city": "city 1"}]
