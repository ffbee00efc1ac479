"""What was recorded for one thing is never taken for another's."""

import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import TypedDict

import anyio
import pytest

from loopwright import (
    Budget,
    BudgetExceeded,
    CycleFlow,
    LLMAgent,
    MapFlow,
    Memory,
    Paused,
    ReplayError,
    SequentialFlow,
    StoreError,
    as_agent,
    ask,
)
from loopwright.core.journal.submit import create_run
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel
from tests.support.journals import contents

pytestmark = pytest.mark.anyio


class Customer:
    def __init__(self, name):
        self.name = name


@dataclass
class Charge:
    name: str = "ann"


@dataclass
class Refund:
    name: str = "ann"


async def side_by_side(function, items):
    outputs = [None] * len(items)

    async def one(index):
        outputs[index] = await function(items[index])

    async with anyio.create_task_group() as tasks:
        for index in range(len(items)):
            tasks.start_soon(one, index)
    return outputs


async def test_equal_calls_that_start_together_each_get_their_own_result(run):
    ideas, stalls = count(), iter([0, 7, 19])

    @as_agent
    async def invent(_):
        return next(ideas)

    @as_agent
    async def best_of(number):
        stall = next(stalls)

        async def one(index):
            if index == stall:
                time.sleep(0.002)
            return (await invent.call("a title")).output

        return await side_by_side(one, range(number))

    first, *replays = [(await best_of.call(20, **run)).output for _ in range(3)]
    assert (sorted(first), replays) == (list(range(20)), [first, first])


def after_a_lookup(messages):
    lookup, serve = as_agent(str, blocking=False), as_agent(lambda x: "served", name="serve")

    async def one(index):
        await lookup.call(index)
        return (await serve.call(messages[index])).output

    async def everyone(_):
        return await side_by_side(one, range(len(messages)))

    return as_agent(everyone)


@pytest.mark.parametrize("messages", [[Customer("ann"), Customer("bob")], [Charge(), Refund()]])
async def test_messages_that_a_replay_could_swap_are_refused(messages, run):
    with pytest.raises(StoreError, match=r"everyone/serve.*cannot tell apart"):
        await after_a_lookup(messages).call(None, **run)


async def test_tasks_may_share_an_object_or_send_it_with_an_id(run):
    shared = Customer("all")
    messages = [[shared], [shared], [1, Customer("ann")], [2, Customer("bob")]]
    assert (await after_a_lookup(messages).call(None, **run)).output == ["served"] * 4


async def test_an_approval_holds_only_for_the_message_of_the_step_that_asked(steps, run):
    async def approve(total):
        assert await ask("Go ahead?", returns=bool)
        return total

    def add_up(prices):
        return " + ".join(price for price in prices if isinstance(price, str))

    prices = MapFlow(steps("price"), errors="collect")
    flow = SequentialFlow([prices, add_up, approve, steps("pay")])
    steps.down = {"price"}
    with pytest.raises(Paused) as pause:
        await flow.call(["a"], **run)
    [old] = pause.value.questions
    await flow.call(["a"], **run, answers={old.id: True})
    steps.down = set()
    with pytest.raises(Paused) as pause:
        await flow.call(["a"], **run, retry_failed=True, answers={old.id: True})
    [new] = pause.value.questions
    assert (new.id != old.id, steps.runs["pay"]) == (True, 1)
    assert (await flow.call(["a"], **run, answers={new.id: True})).output == "a price pay"
    assert (await flow.call(["a"], **run)).output == "a price pay"


@pytest.mark.parametrize("elsewhere", [False, True])
async def test_a_run_does_not_serve_another_memory(elsewhere, store, run, tmp_path):
    agent = LLMAgent(name="chat", model=ScriptedModel(["Hello, Ann"]))
    with SQLiteStore(tmp_path / "runs.db") as other:
        memories = other if elsewhere else store
        await agent.call("Hi", **run, memory=memories.memory("ann"))
        for memory in (memories.memory("bob"), Memory()):
            with pytest.raises(ReplayError, match="another memory"):
                await agent.call("Hi", **run, memory=memory)
            await memory.load()
            assert list(memory) == []
        assert (await agent.call("Hi", **run, memory=other.memory("ann"))).output == "Hello, Ann"


async def test_a_pending_run_does_not_serve_another_memory(store):
    for _ in range(2):
        await create_run(store, "run", "chat", "Hi", memory_id="ann")
    with pytest.raises(ReplayError, match="memory"):
        await create_run(store, "run", "chat", "Hi", memory_id="bob")


async def test_a_raised_budget_does_not_excuse_a_later_change_before_it(steps, run):
    rest = [CycleFlow([LLMAgent(name="a", model=ScriptedModel(["one", "two"]))], cycles=2), ask]
    flow = SequentialFlow([steps("pay"), *rest])
    with suppress(BudgetExceeded, Paused):
        await flow.call("x", **run, budget=Budget(requests=1))
    with pytest.raises(Paused, match="two"):
        await flow.call("x", **run, budget=Budget(requests=9))
    with pytest.raises(ReplayError, match="its place held the function 'pay'"):
        await SequentialFlow([steps("new"), steps("pay"), *rest]).call("x", **run)
    assert steps.runs == {"pay": 1}


@pytest.mark.parametrize("wrap", [lambda scores: scores, lambda scores: [scores] * 4])
async def test_a_reordered_dict_keeps_its_order(wrap, run):
    scores = {f"team {n}": n for n in range(20)}
    ranked = wrap(dict(reversed(scores.items())))
    flow = as_agent(lambda _: ranked)
    await flow.call(wrap(scores), **run)
    assert repr((await flow.call(wrap(scores), **run)).output) == repr(ranked)


async def test_a_message_changed_in_place_is_stored_as_it_was(steps, store, run):
    each = MapFlow(steps("a"), errors="collect")

    @as_agent
    async def flow(items):
        items.append("extra")
        return (await each.call(items)).output

    steps.down = {"a"}
    await flow.call(["x"], **run)
    steps.down = set()
    await flow.resume("run", store=store, retry_failed=True)
    assert (await flow.resume("run", store=store)).output == ["x a", "extra a"]


async def test_a_plain_value_is_not_rewritten_when_its_annotation_is_spelled_anew(run):
    def flow(module, number):
        info = TypedDict("Info", {"id": int})  # noqa: UP013
        info.__module__ = module

        def fetch(_) -> list[info]:
            return [{"id": "7", "more": True}]

        def total(_) -> number:
            return 0

        return SequentialFlow([fetch, total, repr])

    await flow("__main__", float).call(None, **run)
    result = await flow("app.jobs", float | None).call(None, **run)
    assert (result.steps[0].output, result.output) == ([{"id": "7", "more": True}], "0")


async def test_an_errors_ordinary_key_is_replayed_and_its_secret_ones_are_not(store, run):
    def look_up(name):
        error = LookupError("missing")
        vars(error).update(key=name, api_key="hunter2", signing_key="0123456789abcdef")
        raise error

    @as_agent
    async def flow(name):
        try:
            await as_agent(look_up).call(name)
        except LookupError as error:
            return error.key

    assert [(await flow.call("colour", **run)).output for _ in range(2)] == ["colour"] * 2
    stored = await contents(store)
    assert ("hunter2" in stored, "0123456789abcdef" in stored) == (False, False)


async def test_a_finished_flow_never_starts_a_new_at_most_once_call(steps, run):
    pay = steps("pay", at_most_once=True)

    def flow(currency):
        async def pay_all(amounts):
            return len(await side_by_side(pay.call, [f"{n} {currency}" for n in amounts]))

        return as_agent(pay_all)

    await flow("eur").call([1, 2], **run)
    with pytest.raises(ReplayError, match="no longer calls 'pay'"):
        await flow("EUR").call([1, 2], **run)
    assert steps.runs == {"pay": 2}


@pytest.mark.parametrize("pay_first", [False, True])
async def test_a_raised_budget_lets_a_stopped_cycle_go_on_to_new_payments(pay_first, steps, run):
    parts = [LLMAgent(name="a", model=ScriptedModel(lambda _: "ok")), steps("p", at_most_once=True)]
    flow = CycleFlow(parts[::-1] if pay_first else parts, cycles=4)
    for requests in (1, 1, 2, 2, 9, 9):
        result = await flow.call("x", **run, budget=Budget(requests=requests))
        assert result.cycles == min(requests, 4)
    assert steps.runs == {"p": 4}
