"""A stalled listener or a locked store holds up no deadline, and a run is always released."""

import math
import sqlite3
import time
from contextlib import closing

import anyio
import pytest

from loopwright import (
    Budget,
    BudgetExceeded,
    CallStarted,
    CycleFinished,
    CycleFlow,
    LLMAgent,
    LoopwrightWarning,
    SequentialFlow,
    StoppedByBudget,
    StoreError,
    Timeout,
    as_agent,
    partial_result,
)
from loopwright.core.journal import closing as closing_module
from loopwright.core.journal import writer as writer_module
from loopwright.core.layers.events import listeners
from loopwright.testing import ScriptedModel
from tests.support.journals import status

pytestmark = [pytest.mark.anyio, pytest.mark.steady_clock]
SOON = 0.1
NEVER = 15  # well short of the store's own timeout


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(listeners, "_GRACE", 0.02)
    monkeypatch.setattr(closing_module, "GRACE", 0.2)


async def add_one(number):
    await anyio.sleep(0.001)
    return number + 1


def endless(step=add_one, **options):
    return CycleFlow([step], cycles=math.inf, **options)


DEADLINES = {
    "the call's": lambda step: (endless(step), {"budget": Budget(seconds=SOON)}),
    "the cycle's": lambda step: (endless(step, budget=Budget(seconds=SOON)), {}),
    "a Timeout": lambda step: (Timeout(endless(step), SOON), {}),
}
STALLS = {
    "first": lambda event: True,
    "cycle": lambda event: isinstance(event, CycleFinished),
    "step": lambda event: isinstance(event, CallStarted) and event.message == 1,
}


@pytest.mark.parametrize("deadline", DEADLINES)
@pytest.mark.parametrize("stall", STALLS)
async def test_a_stalled_listener_holds_up_no_deadline(deadline, stall):
    async def listener(event):
        if STALLS[stall](event):
            await anyio.sleep_forever()

    flow, options = DEADLINES[deadline](add_one)
    with anyio.move_on_after(NEVER) as guard:
        try:
            assert (await flow.call(0, on_event=listener, **options)).stopped == StoppedByBudget()
        except (BudgetExceeded, TimeoutError):
            assert stall == "first" or deadline == "a Timeout"
    assert not guard.cancel_called


async def test_a_slow_listener_hears_the_end_of_a_run_that_got_over_a_timeout():
    heard = []

    async def listener(event):
        await anyio.sleep(0.1 if event.path == "carry_on" else 0)
        heard.append((event.type, event.path))

    @as_agent
    async def carry_on(_):
        with pytest.raises(TimeoutError):
            await Timeout(endless(), 0.01).call(0)
        return await as_agent(add_one).call(0)

    await carry_on.call(0, on_event=listener)
    assert heard[-1] == ("call_finished", "carry_on")


@pytest.fixture
def other(tmp_path):
    """Another program's connection to the store's file."""
    with closing(sqlite3.connect(tmp_path / "runs.db", isolation_level=None)) as connection:
        yield connection


async def released(store):
    while await status(store) == "running":
        await anyio.sleep(0.02)


@pytest.mark.parametrize("deadline", [*DEADLINES, "a cancellation"])
async def test_a_locked_store_holds_up_no_deadline(deadline, other, store, run):
    seen = []

    async def lock(number):
        seen.append(number)
        if seen == [0]:
            other.execute("BEGIN IMMEDIATE")
            scope.deadline = anyio.current_time() + (NEVER if deadline in DEADLINES else SOON)
        return number + 1

    flow, options = DEADLINES.get(deadline, lambda step: (endless(step), {}))(lock)
    began = anyio.current_time()
    with (
        anyio.CancelScope() as scope,
        pytest.raises((StoreError, BudgetExceeded, TimeoutError)) as failure,
    ):
        await flow.call(0, **run, **options)
    assert scope.cancelled_caught or partial_result(failure.value).run_id == "run"
    assert anyio.current_time() - began < NEVER
    other.execute("ROLLBACK")
    with anyio.fail_after(NEVER):
        await released(store)
    assert await status(store) == "cancelled"


async def test_a_cycle_out_of_seconds_returns_its_draft_from_a_locked_store(other, store, run):
    async def lock(number):
        if number == 1 and not other.in_transaction:
            other.execute("BEGIN IMMEDIATE")
        return number + 1

    with anyio.fail_after(NEVER), pytest.warns(LoopwrightWarning, match="end is not recorded"):
        result = await endless(lock).call(0, **run, budget=Budget(seconds=0.5))
    assert (result.output, result.stopped, result.completed) == (1, StoppedByBudget(), False)
    other.execute("ROLLBACK")
    with anyio.fail_after(NEVER):
        await released(store)
    assert await status(store) == "cancelled"


async def test_a_store_that_is_locked_from_the_start_holds_up_no_budget(other, store, run):
    await store.runs()
    other.execute("BEGIN IMMEDIATE")
    with anyio.fail_after(NEVER), pytest.raises(StoreError, match="did not answer in time"):
        await endless().call(0, **run, budget=Budget(seconds=SOON))


def compute(seconds):
    until = time.process_time() + seconds
    while time.process_time() < until:
        pass


class Crowded:
    """A healthy store in a process so busy that, once `is_busy`, a write takes several graces."""

    def __init__(self, store):
        self.store, self.is_busy = store, False

    def __getattr__(self, name):
        return getattr(self.store, name)

    async def append(self, lease, entries):
        for _ in range(300 if self.is_busy else 0):
            compute(0.002)
            await anyio.sleep(0)
        return await self.store.append(lease, entries)


async def test_a_busy_process_keeps_what_a_cancelled_run_spent(monkeypatch, store):
    monkeypatch.setattr(closing_module, "_MOST_GRACES", math.inf)  # however slow this machine is
    crowded = Crowded(store)

    async def reply(_):
        if not scope.cancel_called:
            crowded.is_busy = True
            scope.cancel()
            await anyio.sleep_forever()
        return "done"

    agent = LLMAgent(model=ScriptedModel(reply))
    with anyio.CancelScope() as scope:
        await agent.call("go", store=crowded, run_id="run")
    with anyio.fail_after(NEVER):
        await released(store)
    assert (await agent.resume("run", store=store)).usage.requests == 2


async def test_a_busy_process_still_gives_up_a_locked_store(other, store, run):
    async def lock(number):
        other.execute("BEGIN IMMEDIATE")
        others.start_soon(keep_busy)
        scope.cancel()
        return number

    async def keep_busy():
        while True:
            compute(0.001)
            await anyio.sleep(0)

    async with anyio.create_task_group() as others:
        began = anyio.current_time()
        with anyio.CancelScope() as scope:
            await endless(lock).call(0, **run)
        others.cancel_scope.cancel()
    assert anyio.current_time() - began < NEVER
    other.execute("ROLLBACK")
    with anyio.fail_after(NEVER):
        await released(store)


@pytest.mark.parametrize(
    ("before", "after", "is_kept"),
    [
        ("idle 0", "idle 0.15", True),
        ("idle 0", "idle 1", False),
        ("idle 0", "busy 1", True),
        ("idle 0", "busy 10", False),
        ("idle 0.4", "idle 0.3", False),
        ("busy 0.4", "idle 0.3", True),
    ],
)
async def test_a_cancelled_run_waits_for_a_slow_write_by_idle_time(
    before, after, is_kept, monkeypatch, store
):
    spent, kept = {"idle": 0.0, "busy": 0.0}, []
    monkeypatch.setattr(closing_module, "GRACE", 0.6)
    monkeypatch.setattr(closing_module, "process_time", lambda: spent["busy"])
    monkeypatch.setattr(writer_module, "process_time", lambda: spent["busy"])
    monkeypatch.setattr(writer_module, "perf_counter", lambda: sum(spent.values()))

    async def spend(spell):
        state, seconds = spell.split()
        end = anyio.current_time() + float(seconds)
        while (now := anyio.current_time()) < end:
            await anyio.sleep(0.01)
            spent[state] += anyio.current_time() - now

    class Slow(Crowded):
        async def append(self, lease, entries):
            if self.is_busy and not scope.cancel_called:
                await spend(before)
                scope.cancel()
                await spend(after)
                kept.append(entries)
            return await self.store.append(lease, entries)

    async def step(number):
        slow.is_busy = True
        return number + 1

    slow = Slow(store)
    with anyio.CancelScope() as scope:
        await endless(step).call(0, store=slow, run_id="run")
    assert bool(kept) is is_kept
    with anyio.fail_after(NEVER):
        await released(store)


class Detached:
    def __repr__(self):
        raise RuntimeError("detached from its database")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError("no text")


@pytest.mark.parametrize("make", [Detached, lambda: [Unprintable()], lambda: 10**5000])
async def test_an_output_that_cannot_be_shown_still_ends_its_run(make, steps, store, run):
    output = make()

    @as_agent
    async def flow(message):
        await steps("a").call(message)
        return output

    for _ in range(2):
        assert (await SequentialFlow([flow]).call("x", **run)).output is output
    assert await status(store) == "finished"
    await store.delete("run")


async def test_a_run_is_released_though_its_outcome_cannot_be_written(monkeypatch, store, run):
    def fail(_):
        raise MemoryError

    monkeypatch.setattr("loopwright.core.journal.runs.usage_to_json", fail)
    with pytest.raises(MemoryError):
        await as_agent(add_one).call(1, **run)
    assert await status(store) != "running"
