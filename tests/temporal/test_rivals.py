"""The runs of remote flows: among each other as alternatives, and inside a stored caller."""

import gc
import weakref
from contextlib import nullcontext, suppress

import anyio
import pytest

from loopwright import (
    BestOf,
    ConfigError,
    CycleFlow,
    Fallback,
    LoopwrightError,
    MapFlow,
    Paused,
    Race,
    SequentialFlow,
    as_agent,
    ask,
    current_cycle,
    supervise,
)
from loopwright.core.journal import loop_checkpoints
from loopwright.core.kernel.series import RunElsewhere
from loopwright.temporal import Worker

pytestmark = [pytest.mark.anyio, pytest.mark.services]


def paying(paid, name="pay"):
    async def pay(order):
        paid.append((name, order))
        return order

    return as_agent(pay, name=name, at_most_once=True)


async def lose(_):
    raise ValueError("after the payment")


async def test_a_fallback_repeats_no_payment_but_may_make_another(site, fleet):
    paid = []
    flows = {
        "first": SequentialFlow([paying(paid), lose]),
        "same": paying(paid) >> str,
        "other": paying(paid, "pay_otherwise") >> str,
    }
    async with Worker(flows, **site):
        result = await Fallback([fleet.flow(name) for name in flows]).call("A-1")
    assert (result.output, paid) == ("A-1", [("pay", "A-1"), ("pay_otherwise", "A-1")])
    assert isinstance(result.steps[1].error, LoopwrightError)
    assert "'pay' is at_most_once, and another attempt" in str(result.steps[1].error)


@pytest.mark.parametrize(
    "rivalry",
    [lambda flow: Race([flow] * 3), lambda flow: BestOf(flow, n=3, judge=len)],
    ids=["race", "best of"],
)
async def test_of_rivals_that_come_to_a_payment_at_once_one_pays(site, fleet, rivalry):
    paid, arrived = [], []

    async def line_up(order):
        arrived.append(order)
        while len(arrived) < 3:
            await anyio.sleep(0.001)
        return order

    async with Worker([SequentialFlow([line_up, paying(paid)], name="order")], **site):
        result = await rivalry(fleet.flow("order")).call("A-1")
    assert (result.output, paid) == ("A-1", [("pay", "A-1")])


async def test_the_items_and_steps_of_one_attempt_each_pay(site, fleet):
    paid = []
    order = fleet.flow("order")
    async with Worker({"order": paying(paid) >> str}, **site):
        await Fallback([MapFlow(order >> order), lose]).call(["A", "B"])
    assert sorted(each for _, each in paid) == ["A", "A", "B", "B"]


async def test_a_question_is_listed_once_and_the_run_is_erased_with_its_caller(site, fleet, store):
    async def approve(order):
        return await ask(f"Refund {order}?", bool)

    caller = SequentialFlow([fleet.flow("approve")], name="caller")
    async with Worker([approve], **site):
        with pytest.raises(Paused):
            await caller.call("A-1", store=store, run_id="job", tags={"user": "ann"})
        [question] = await store.questions()
        await store.answer(question.run_id, {question.id: True})
        await supervise([caller], store=store, once=True)
    assert [run.status for run in await store.runs()] == ["finished", "finished"]
    await store.erase(tags={"user": "ann"})
    assert await store.runs() == []


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("first", ["local", "remote"])
async def test_a_local_step_and_a_remote_flows_are_one_effect(site, fleet, store, first, is_stored):
    paid = []
    run = {"store": store, "run_id": "job"} if is_stored else {}
    rivals = [SequentialFlow([paying(paid), lose]), fleet.flow("order")]
    flow = Fallback([*(rivals if first == "local" else rivals[::-1]), paying(paid, "by_post")])
    async with Worker({"order": paying(paid) >> lose}, **site):
        result = await flow.call("A-1", **run)
        assert not is_stored or (await flow.call("A-1", **run)).output == "A-1"
    assert paid == [("pay", "A-1"), ("by_post", "A-1")]
    assert "'pay' is at_most_once, and another attempt" in str(result.steps[1].error)


@pytest.mark.parametrize("first", ["local", "remote"])
async def test_a_race_between_a_local_step_and_a_remote_flow_pays_once(site, fleet, first):
    paid = []

    async def dawdle(order):
        await anyio.sleep(0.05)
        return order

    rivals = [paying(paid) >> dawdle, fleet.flow("order")]
    async with Worker({"order": paying(paid) >> str}, **site):
        contest = BestOf(Race(rivals if first == "local" else rivals[::-1]), n=2, judge=len)
        result = await contest.call("A-1")
    assert (result.output, paid) == ("A-1", [("pay", "A-1")])


async def test_the_runs_of_an_endless_callers_old_cycles_are_pruned(
    site, fleet, store, monkeypatch
):
    for name, value in {"CALLS": 1, "ROUNDS": 3, "SHARE": 1000}.items():
        monkeypatch.setattr(loop_checkpoints, name, value)

    async def gate(number):
        return await ask("Next?", int) if number == 4 else number

    caller = CycleFlow([fleet.flow("count"), gate], cycles=5)
    async with Worker({"count": as_agent(lambda number: number + 1) >> int}, **site):
        with pytest.raises(Paused):
            await caller.call(0, store=store, run_id="job")
        assert (await store.prune(older_than=0)).runs == 3
        assert (await caller.resume("job", store=store, human=lambda _: 10)).output == 11


async def test_a_function_does_not_keep_the_messages_of_the_remote_calls_beneath_it(site, fleet):
    class Order(dict):
        pass

    orders = []

    async def order(_):
        gc.collect()
        alive = sum(each() is not None for each in orders)
        orders.append(weakref.ref(made := Order(alive=alive)))
        await fleet.flow("count").call(made)
        return alive

    async def serve(message):
        return await CycleFlow([order], cycles=4).call(message)

    async with Worker({"count": as_agent(len)}, **site):
        assert (await as_agent(serve).call("")).output <= 1


@pytest.mark.parametrize("is_once", [False, True])
async def test_a_loop_of_remote_calls_beneath_a_function_keeps_no_record_of_each(
    site, fleet, is_once
):
    paid = []
    records = []

    async def check(_):
        gc.collect()
        records.append(sum(type(each) is RunElsewhere for each in gc.get_objects()))
        if len(records) == 4:
            raise ConnectionError
        return "A-1"

    async def serve(message):
        loop = CycleFlow([fleet.flow("pay"), check], cycles=4)
        with suppress(ConnectionError):
            return await loop.call(message)
        return await loop.call(message)

    async with Worker({"pay": as_agent(paid.append, at_most_once=is_once)}, **site):
        with pytest.raises(ConfigError, match="is not tried again") if is_once else nullcontext():
            await as_agent(serve).call("A-1")
    assert records[3] == records[1]
    assert len(paid) == (4 if is_once else 8)


async def test_a_retry_knows_the_remote_starts_of_rounds_that_a_resume_skips(
    site, fleet, store, monkeypatch
):
    monkeypatch.setattr(loop_checkpoints, "CALLS", 1)
    monkeypatch.setattr(loop_checkpoints, "ROUNDS", 1)
    monkeypatch.setattr(loop_checkpoints, "SHARE", 1000)
    paid = []

    async def work(_):
        number = current_cycle().number
        if number == 1:
            await fleet.flow("pay").call("A-1")
        if number == 4:
            raise ConnectionError
        return number

    async def serve(message):
        loop = CycleFlow([work], cycles=5)
        with suppress(ConnectionError):
            return await loop.call(message)
        await ask("Again?")
        return await loop.call(message)

    run = {"store": store, "run_id": "serve"}
    async with Worker({"pay": as_agent(paid.append, at_most_once=True)}, **site):
        with pytest.raises(Paused) as paused:
            await as_agent(serve).call(0, **run)
        with pytest.raises(ConfigError, match="is not tried again"):
            await as_agent(serve).call(0, answers={paused.value.questions[0].id: "yes"}, **run)
    assert paid == ["A-1"]


async def test_so_does_a_fallback_to_a_local_step(site, fleet, store, monkeypatch):
    for name, value in {"CALLS": 1, "ROUNDS": 1, "SHARE": 1000}.items():
        monkeypatch.setattr(loop_checkpoints, name, value)
    paid = []

    async def work(_):
        number = current_cycle().number
        if number == 1:
            await fleet.flow("order").call("A-1")
        if number == 4:
            await lose(await ask("Go on?"))
        return number

    flow = Fallback([CycleFlow([work], cycles=5), paying(paid), paying(paid, "by_post")])
    run = {"store": store, "run_id": "job"}
    async with Worker({"order": paying(paid) >> str}, **site):
        with pytest.raises(Paused):
            await flow.call("A-1", **run)
        await flow.call("A-1", human=str, **run)
    assert paid == [("pay", "A-1"), ("by_post", "A-1")]
