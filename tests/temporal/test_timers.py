"""Sleeps, expiring questions, `store.answer` and an operator's pause, on a fleet."""

from contextlib import suppress

import anyio
import pytest

from loopwright import (
    Budget,
    ConfigError,
    LLMAgent,
    Paused,
    Retry,
    SequentialFlow,
    as_agent,
    ask,
    sleep,
)
from loopwright.temporal import Fleet, TemporalError, Worker, waking
from loopwright.testing import ScriptedModel
from tests.support.services import program

pytestmark = [pytest.mark.anyio, pytest.mark.services]


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(waking, "POLL", 0.05)


async def until_status(store, run_id, status):
    with anyio.fail_after(60):
        while (await store.run(run_id)).status != status:
            await anyio.sleep(0.02)


async def nap(seconds):
    await sleep(seconds)
    return "rested"


async def decide(seconds):
    return await ask("Refund?", expires=seconds, default="lapsed")


async def test_a_sleeping_run_leaves_its_worker_free_and_temporal_wakes_it(site, fleet, store):
    async with Worker([nap], concurrency=1, **site):
        await fleet.start("nap", 3600, run_id="long")
        await until_status(store, "long", "paused")
        await fleet.start("nap", 2.5, run_id="short")
        await until_status(store, "short", "paused")
        assert (await store.run("short")).due is None
        assert (await fleet.result("short")).output == "rested"
        await fleet.cancel("long")
        with pytest.raises(TemporalError, match="is cancelled"):
            await fleet.result("long")


async def test_a_supervised_caller_pauses_while_its_remote_flow_sleeps(site, fleet, store):
    steps = []
    answered = anyio.Event()

    async def go_on(_):
        answered.set()
        return 3

    inner = SequentialFlow([steps.append, lambda _: 3600, decide, go_on, nap], name="inner")
    outer = SequentialFlow([fleet.flow("inner"), str.upper], name="outer")
    async with Worker([inner, outer], **site):
        await fleet.start("outer", "once", run_id="outer")
        with pytest.raises(Paused) as paused:
            await fleet.result("outer")
        await store.answer("outer", {paused.value.questions[0].id: "yes"})
        await answered.wait()
        await until_status(store, "outer", "paused")
        assert (await fleet.result("outer")).output == "RESTED"
    assert steps == ["once"]


async def test_aborting_a_paused_caller_ends_its_sleeping_remote_run(site, fleet, store):
    outer = SequentialFlow([fleet.flow("nap")], name="outer")
    async with Worker([nap, outer], **site):
        await fleet.start("outer", 3600, run_id="outer")
        await until_status(store, "outer", "paused")
        await fleet.abort("outer")
    assert [run.status for run in await store.runs()] == ["aborted", "aborted"]
    assert (await store.prune(older_than=0)).runs == 2


async def test_a_question_expires_and_another_is_answered_through_the_store(site, fleet, store):
    async with Worker([decide], **site):
        await fleet.start("decide", 3600, run_id="answered")
        with pytest.raises(Paused) as paused:
            await fleet.result("answered")
        await store.answer("answered", {paused.value.questions[0].id: "yes"})
        assert (await fleet.result("answered")).output == "yes"
        await fleet.start("decide", 1, run_id="left")
        await until_status(store, "left", "finished")
        assert (await fleet.result("left")).output == "lapsed"


async def test_a_remote_flows_question_expires_for_its_caller(site, fleet):
    async def absent(_):
        await anyio.sleep_forever()

    async with Worker([decide], **site):
        assert (await fleet.flow("decide").call(1.5, human=absent)).output == "lapsed"
        assert (await fleet.flow("decide").call(3600, human=lambda _: "yes")).output == "yes"


async def test_workers_take_submitted_runs_and_charge_their_account(site, fleet, store):
    chat = LLMAgent(model=ScriptedModel(["hello"]), name="chat")
    async with Worker([chat], **site):
        run_id = await chat.submit("hi", store=store, budget=Budget(requests=1, account="acme"))
        assert (await fleet.result(run_id)).output == "hello"
    assert (await store.spending("acme")).requests == 1


async def test_an_activity_that_is_paused_stays_so(site, store):
    fleet, starts = Fleet(**site, takeover=3), []

    async def work(message):
        starts.append(message)
        if len(starts) == 1:
            await anyio.sleep_forever()
        return "done"

    async def tell_activity(verb):
        where = ["--address", site["temporal"], "--workflow-id", f"{site['task_queue']}/job"]
        await anyio.run_process(
            [program("temporal"), "activity", verb, *where, "--activity-id", "1"]
        )

    async with Worker([work], **site):
        await fleet.start("work", "a", run_id="job")
        await until_status(store, "job", "running")
        await tell_activity("pause")
        with anyio.fail_after(60):
            while (await store.run("job")).status == "running" and len(starts) < 2:
                await anyio.sleep(0.02)
        await anyio.sleep(1)
        assert len(starts) == 1
        await tell_activity("unpause")
        assert (await fleet.result("job")).output == "done"


@pytest.mark.parametrize("is_own_loop", [False, True])
async def test_retry_round_a_remote_flow_never_repeats_an_at_most_once_step(
    site, fleet, is_own_loop
):
    paid, failures = [], []

    async def check(order):
        if not failures:
            failures.append("early")
            raise ValueError("before the payment")
        return order

    @as_agent(at_most_once=True)
    async def pay(order):
        paid.append(order)

    async def ship(_):
        raise ValueError("after the payment")

    async def own_loop(order):
        for _ in range(3):
            with suppress(ValueError):
                return await fleet.flow("order").call(order)
        return await fleet.flow("order").call(order)

    flow = as_agent(own_loop) if is_own_loop else Retry(fleet.flow("order"), attempts=4, wait=0)
    async with Worker([SequentialFlow([check, pay, ship], name="order")], **site):
        with pytest.raises(ConfigError, match="began 'pay', which runs at most once"):
            await flow.call("A-1")
    assert paid == ["A-1"]
