import tracemalloc

import anyio
import pytest

from loopwright import (
    BroadcastFlow,
    ConfigError,
    CycleFlow,
    Fallback,
    Image,
    LLMAgent,
    MapFlow,
    Memory,
    Retry,
    SequentialFlow,
    State,
    Timeout,
    as_agent,
    current_call,
    tool,
)
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from tests.support.conversations import assert_valid, recite, results, scripted, texts

pytestmark = pytest.mark.anyio


def parrot(name="parrot", **options):
    return LLMAgent(name=name, model=ScriptedModel(recite), **options)


def say(text):
    return as_agent(lambda _: text, blocking=False)


def fail(message):
    raise ValueError(message)


async def test_an_agent_remembers_within_a_call_and_the_next_starts_clean():
    agent = parrot()
    flow = agent >> say("b") >> agent
    assert [(await flow.call(text)).output for text in "xy"] == ["x b", "y b"]


async def test_an_earlier_result_does_not_see_what_was_said_later():
    result = await CycleFlow([say("a"), parrot()], cycles=3).call("")
    assert [len(step.state.messages) for step in result.steps[1::2]] == [2, 4, 6]


async def test_a_memory_continues_the_conversation_also_through_json():
    def ping():
        return Image.from_bytes(b"GIF8")

    memory = Memory()
    first = await scripted(tool_call("ping"), "Ok", name="parrot", tools=[ping]).call(
        "a", memory=memory
    )
    restored = Memory.from_json(memory.to_json())
    assert first.state.messages == restored["parrot"]
    assert (await parrot().call("b", memory=restored)).output == "a b"
    assert (await parrot().call("c", memory=memory)).output == "a c"


async def test_an_own_memory_lasts_until_reset():
    agent = parrot(memory=Memory())
    flow = SequentialFlow([agent])
    assert [(await flow.call(text, memory=Memory())).output for text in "ab"] == ["a", "a b"]
    for holder in (flow, scripted(tools=[agent]), CycleFlow([str], observer=agent)):
        holder.reset()
        assert (await agent.call("c")).output == "c"


async def test_remember_false_never_remembers():
    agent, memory = parrot(remember=False), Memory()
    assert (await (agent >> say("b") >> agent).call("a", memory=memory)).output == "b"
    assert list(memory) == []


async def test_a_hundred_interleaved_calls_share_nothing():
    everyone, arrived, outputs = anyio.Event(), [], {}

    async def look(state: State):
        arrived.append(None)
        if len(arrived) == 100:
            everyone.set()
        await everyone.wait()
        return f"{current_call().context} {state.messages[0].text}"

    def script(request):
        last = request.messages[-1]
        return last.text.split()[0] if last.role == "tool" else tool_call("look")

    model = ScriptedModel(script)
    agent = LLMAgent(model=model, tools=[look], system_prompt=lambda: current_call().context)
    flow = CycleFlow([agent], cycles=2)

    async def serve(marker):
        outputs[marker] = (await flow.call(marker, context=marker)).output

    async with anyio.create_task_group() as tasks:
        for n in range(100):
            tasks.start_soon(serve, f"user{n}")
    assert outputs == {f"user{n}": f"user{n}" for n in range(100)}
    assert len(model.requests) == 400
    for request in model.requests:
        assert set(" ".join(texts(request.messages)).split()) == {request.system}


@pytest.mark.parametrize("own", [False, True])
async def test_simultaneous_calls_on_one_memory_take_turns(own):
    async def slowly(request):
        await anyio.wait_all_tasks_blocked()
        return recite(request)

    memory = Memory()
    agent = LLMAgent(name="parrot", model=ScriptedModel(slowly), memory=memory if own else None)
    async with anyio.create_task_group() as tasks:
        for text in "abc":
            tasks.start_soon(lambda text=text: agent.call(text, memory=None if own else memory))
    said, replies = texts(memory["parrot"][::2]), texts(memory["parrot"][1::2])
    assert sorted(said) == list("abc")
    assert replies == [" ".join(said[:n]) for n in (1, 2, 3)]


async def test_the_turns_of_branches_are_appended_in_the_branches_order():
    agent, memory, second_is_done = parrot(), Memory(), anyio.Event()

    async def wait(_):
        await second_is_done.wait()
        return "a"

    async def tell(message):
        second_is_done.set()
        return message

    await agent.call("before", memory=memory)
    flow = BroadcastFlow([wait >> agent, say("b") >> agent >> tell]) >> say("c") >> agent
    result = await flow.call("", memory=memory)
    assert result.steps[0].output == ["before a", "before b"]
    assert texts(memory["parrot"][::2]) == ["before", "a", "b", "c"]
    assert (await flow.call("")).output == "a b c"


async def test_map_items_add_to_an_own_memory_in_their_order():
    memory = Memory()
    await MapFlow(parrot(memory=memory)).call(["a", "b"])
    assert texts(memory["parrot"]) == ["a", "a", "b", "b"]


async def test_a_failure_keeps_the_tools_that_ran_in_every_branch():
    paid, both = [], anyio.Event()

    async def refund(order: str):
        paid.append(order)

    async def script(request):
        last = request.messages[-1]
        if last.role == "user":
            return tool_call("refund", order=last.text)
        if request.messages[0].text == "B":
            both.set()
            await anyio.sleep_forever()
        await both.wait()
        raise ValueError("down")

    agent, memory = LLMAgent(name="desk", model=ScriptedModel(script), tools=[refund]), Memory()
    with pytest.raises(ValueError, match="down"):
        await BroadcastFlow([say("A") >> agent, say("B") >> agent]).call("", memory=memory)
    assert_valid(memory["desk"])
    known = [call.args["order"] for message in memory["desk"] for call in message.tool_calls]
    assert sorted(known) == sorted(paid) == ["A", "B"]


async def test_failed_attempts_and_branches_leave_no_trace():
    agent, failures = parrot(), iter([ValueError()])

    def flaky(message):
        for error in failures:
            raise error
        return message

    async def hang(message):
        await anyio.sleep_forever()

    for flow in (
        Retry(agent >> flaky, wait=0),
        Fallback([agent >> fail, agent]),
        Fallback([Timeout(agent >> hang, 0.02), agent]),
        BroadcastFlow([agent >> fail, agent], errors="collect"),
    ):
        memory = Memory()
        await flow.call("a", memory=memory)
        assert texts(memory["parrot"]) == ["a", "a"], flow


async def test_map_items_start_clean():
    agent, memory = parrot(), Memory()
    await agent.call("before", memory=memory)
    assert (await MapFlow(agent, concurrency=1).call(["a", "b"], memory=memory)).output == list(
        "ab"
    )
    assert len(memory["parrot"]) == 2


@pytest.mark.parametrize("sequential", [False, True])
async def test_agents_as_tools_start_clean_unless_they_have_a_memory(sequential):
    plain, own, memory = parrot(), parrot("own", memory=Memory()), Memory()
    await plain.call("before", memory=memory)
    first = [tool_call("parrot", message="a"), tool_call("parrot", message="b")]
    second = [tool_call("own", message="d"), tool_call("parrot", message="e")]
    tools = [tool(each, sequential=sequential) for each in (plain, own)]
    boss = scripted([*first, tool_call("own", message="c")], second, "Done.", tools=tools)
    assert texts(results(await boss.call("Go.", memory=memory))) == ["a", "b", "c", "c d", "e"]
    assert len(memory["parrot"]) == 2


@pytest.mark.parametrize("own", [False, True])
async def test_a_stored_memory_outlasts_its_store_object(tmp_path, own):
    async def chat(user, text):
        async with SQLiteStore(tmp_path / "runs.db") as store:
            memory = store.memory(user)
            agent = parrot(memory=memory if own else None)
            return (await agent.call(text, memory=None if own else memory)).output

    assert [await chat("ada", "a"), await chat("bob", "b"), await chat("ada", "c")][1:] == [
        "b",
        "a c",
    ]


async def test_two_agents_with_one_name_are_refused():
    writer, critic = parrot(system_prompt="Write."), parrot(system_prompt="Judge.")
    with pytest.raises(ConfigError, match="own name="):
        CycleFlow([writer], observer=Retry(critic))

    async def custom(message):
        await writer.call(message)
        return await critic.call(message)

    with pytest.raises(ConfigError, match="own name="):
        await as_agent(custom).call("a")


async def test_an_equal_agent_built_anew_goes_on_with_the_conversation():
    async def custom(message):
        def ping(): ...

        return await parrot(system_prompt=lambda: message, tools=[ping]).call(message)

    assert (await CycleFlow([custom], cycles=2).call("a")).output == "a a"


async def test_agents_without_names_are_kept_apart_but_need_names_in_a_memory():
    first, second = parrot(None), parrot(None, system_prompt="Judge.")
    flow = CycleFlow([say("a"), first, say("b"), second], cycles=2)
    assert [step.output for step in (await flow.call("")).steps[1::2]] == ["a", "b", "a a", "b b"]
    with pytest.raises(ConfigError, match="own name="):
        await flow.call("", memory=Memory())


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_results_of_a_long_loop_share_one_conversation():
    async def held_by(cycles):
        model = ScriptedModel(lambda request: model.requests.clear() or "Ok")
        tracemalloc.start()
        try:
            result = await CycleFlow([LLMAgent(model=model)], cycles=cycles).call("Go.")
            assert len(result.steps) == cycles
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    await held_by(2)
    assert await held_by(900) < 3.5 * await held_by(300)
