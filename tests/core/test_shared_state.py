"""What simultaneous calls share must neither hang them nor mix them up."""

import asyncio

import anyio
import pytest

from loopwright import (
    BroadcastFlow,
    CycleFlow,
    LLMAgent,
    Memory,
    Retry,
    RunAbortedError,
    Throttle,
    ToolCall,
    as_agent,
    current_call,
    partial_result,
)
from loopwright.testing import ScriptedModel, ScriptedReply

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def talker(name="talker", **options):
    model = ScriptedModel(lambda _: ScriptedReply("hello", delay=0.002))
    return LLMAgent(name=name, model=model, **options)


async def twice_at_once(flow):
    with anyio.fail_after(10):
        async with anyio.create_task_group() as tasks:
            for _ in range(2):
                tasks.start_soon(flow.call, "hi")


async def test_a_throttle_and_a_memorys_turn_do_not_deadlock():
    memory = Memory()
    await twice_at_once(CycleFlow([Throttle(talker(memory=memory), concurrency=1)], cycles=2))
    assert len(memory["talker"]) == 8


@pytest.mark.parametrize("descending", [True, False])
async def test_two_memories_opened_in_either_order_do_not_deadlock(descending):
    own, passed = sorted([Memory(), Memory()], key=id, reverse=descending)
    keeper, guest = talker("keeper", memory=own), talker("guest")

    async def nested(message):
        return await (guest >> keeper).call(message, memory=passed)

    await twice_at_once(CycleFlow([nested], cycles=2))
    assert (len(own["keeper"]), len(passed["guest"])) == (8, 8)


async def test_a_child_that_outlives_its_root_leaves_the_memory_free():
    agent, started, root_over = talker(memory=Memory()), anyio.Event(), anyio.Event()

    async def wait(message):
        started.set()
        await root_over.wait()
        return message

    async with anyio.create_task_group() as tasks:

        async def root(message):
            tasks.start_soon((wait >> agent).call, message)
            await started.wait()

        await as_agent(root).call("hi")
        root_over.set()
    with anyio.fail_after(10):
        assert (await agent.call("again")).output == "hello"


async def test_a_failed_attempt_leaves_nothing_in_a_nested_calls_memory():
    memory, failures = Memory(), [OSError(), OSError()]

    async def flaky(message):
        if failures:
            raise failures.pop()

    await Retry(lambda m: (talker() >> flaky).call(m, memory=memory), wait=0).call("hi")
    assert [message.text for message in memory["talker"]] == ["hi", "hello"]


async def test_runs_that_raise_one_exception_object_each_find_their_own_work():
    error, found, both_failed = OSError("a shared task failed"), {}, anyio.Event()

    async def fail(_):
        await anyio.sleep(0.01)
        raise error

    async def serve(user):
        try:
            await (as_agent(str.upper, blocking=False) >> BroadcastFlow([fail, fail])).call(user)
        except OSError as raised:
            found[user] = None
            if len(found) == 2:
                both_failed.set()
            await both_failed.wait()
            found[user] = partial_result(raised).output

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(serve, "user-1")
        tasks.start_soon(serve, "user-2")
    assert found == {"user-1": "USER-1", "user-2": "USER-2"}


@on_asyncio
async def test_a_stray_task_starts_nothing_after_an_abort():
    ready, aborted, strays, ran = anyio.Event(), anyio.Event(), [], []

    async def wait(_):
        ready.set()
        await aborted.wait()

    async def careless(message):
        strays.append(asyncio.create_task((as_agent(wait) >> ran.append).call(message)))
        await anyio.sleep_forever()

    async with as_agent(careless).start(0) as run:
        await ready.wait()
        run.abort()
        await run.result()
    aborted.set()
    with pytest.raises(RunAbortedError):
        await strays[0]
    assert ran == []


async def test_a_tool_has_one_key_in_every_attempt_though_its_call_id_differs():
    keys = []

    def pay(cents: int) -> str:
        """Pay."""
        keys.append(current_call().key)
        return "paid"

    def asks(call_id):
        return ScriptedReply(tool_calls=[ToolCall("pay", {"cents": 5}, id=call_id)])

    model = ScriptedModel([asks("a"), OSError(), asks("b"), "Done."])
    await Retry(LLMAgent(model=model, tools=[pay]), wait=0).call("Pay.")
    assert keys == [keys[0]] * 2
