"""Calls nest up to the stated limit, whatever layers they are in."""

import anyio
import pytest

import loopwright as lw
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call

pytestmark = pytest.mark.anyio
BUDGET = lw.Budget(requests=500, seconds=600)


def in_function(inner):
    async def function(message):
        return await inner.call(message, budget=BUDGET)

    return lw.as_agent(function)


def as_tool(inner):
    async def deeper() -> str:
        return (await inner.call("hi")).output

    model = ScriptedModel(lambda r: "x" if r.messages[-1].role == "tool" else tool_call("deeper"))
    return lw.LLMAgent(model=model, tools=[deeper], remember=False)


def in_graph(inner):
    return lw.Graph([lw.node(inner, input_name="x", output_name="y", name="n")], output="y")


WRAPPERS = {
    "sequence": lambda a: lw.SequentialFlow([a], name="s"),
    "cycle": lambda a: lw.CycleFlow([a], budget=BUDGET),
    "retry": lw.Retry,
    "fallback": lambda a: lw.Fallback([a, repr]),
    "timeout": lambda a: lw.Timeout(a, 600),
    "throttle": lambda a: lw.Throttle(a, concurrency=1),
    "branch": lambda a: lw.BranchFlow(lambda _: "a", {"a": a}),
    "broadcast": lambda a: lw.BroadcastFlow([a], separator=""),
    "map": lambda a: lw.MapFlow(a),
    "race": lambda a: lw.Race([a]),
    "guard": lambda a: lw.Guard(a, output=[lambda _: None]),
    "best of": lambda a: lw.BestOf(a, 1, judge=lambda _: 1.0),
    "graph": in_graph,
    "function": in_function,
    "plain": lambda a: lw.as_agent(lambda message: a.call_sync(message)),
    "tool": as_tool,
}


def nested(kind, leaf, *, hooks=True):
    flow = lw.as_agent(leaf)
    for _ in range(50 if kind == "tool" else 100):  # a tool call is a level of its own
        flow = WRAPPERS[kind](flow)
        if hooks:
            flow.hook(before_call=lambda _: None, before_step=lambda _: None)
    return flow


def wrapped(kind, value):
    for _ in range(100 if kind == "map" else 0):
        value = [value]
    return value


@pytest.mark.parametrize("kind", WRAPPERS)
async def test_every_flow_nests_to_the_limit(kind, empty_store_file):
    leaf, message = lw.LLMAgent(model=ScriptedModel(lambda _: "x")), wrapped(kind, "hi")
    expected = (await nested(kind, leaf, hooks=False).call(message)).output
    assert "x" in str(expected)
    with SQLiteStore(empty_store_file) as store:
        for _ in range(2):
            result = await nested(kind, leaf).call(
                message, store=store, run_id="r", budget=BUDGET, on_event=lambda _: None
            )
            assert result.output == expected
    assert lw.report(result)


async def test_a_failure_a_pause_and_a_cancellation_come_up_from_the_bottom(empty_store_file):
    async def leaf(message):
        if message == "cancel":
            scope.cancel()
            await anyio.sleep_forever()
        raise KeyError(message)

    with pytest.raises(KeyError) as failure:
        await nested("cycle", leaf).call("fail")
    assert failure.value.__notes__[0].count("cycle 1") == 100
    with anyio.CancelScope() as scope:
        await nested("cycle", leaf).call("cancel")
    assert scope.cancelled_caught
    with SQLiteStore(empty_store_file) as store, pytest.raises(lw.Paused):
        asking = lw.as_agent(lw.ask)
        for _ in range(99):
            asking = lw.Retry(asking).hook(before_call=lambda _: None)
        await asking.call("Go?", store=store)
