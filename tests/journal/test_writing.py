"""How a run's entries reach its store: in order, whole, and never after the run was given up."""

import asyncio
import time
from contextlib import nullcontext

import anyio
import anyio.lowlevel
import pytest

from loopwright import (
    BroadcastFlow,
    CycleFlow,
    OwnershipError,
    SequentialFlow,
    StoppedByAbort,
    StoreError,
    as_agent,
    current_cycle,
)
from loopwright.core.journal import writer
from loopwright.stores import SQLiteStore
from tests.support.journals import Slow, Wrapped, contents, status
from tests.support.stores import sql

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def no_heartbeat(monkeypatch):
    """A heartbeat would bring the news that these tests expect from a step's own write."""
    monkeypatch.setattr(writer, "HEARTBEAT", 1000)


@pytest.fixture
def store(empty_store_file):
    """With so long a lease no write has to renew it, so each can take SQLite's shortcut."""
    with SQLiteStore(empty_store_file, lease=100_000) as store:
        yield store


def counting(at_three):
    """Return a loop of six cycles whose third awaits `at_three()`, and the cycles that ran."""
    ran = []

    async def count(number):
        ran.append(current_cycle())
        if number == 2:
            await at_three()
        return number + 1

    return CycleFlow([count], cycles=6), ran


async def test_a_steps_write_brings_the_news_of_an_abort(store, run):
    flow, ran = counting(lambda: store.abort("run"))
    assert (await flow.call(0, **run)).stopped == StoppedByAbort()
    assert (len(ran), await status(store)) == (3, "aborted")


async def test_a_steps_write_brings_the_news_of_a_message(store, run):
    flow, ran = counting(lambda: store.send("run", "faster"))
    heard = []
    flow.hook(after_cycle=lambda _: heard.append(current_cycle().sent))  # a replay runs it too
    for _ in range(2):
        result = await flow.call(0, **run)
        assert (result.unread, heard.pop()) == ([], ("faster",))
    assert [cycle.sent for cycle in ran] == [()] * 3 + [("faster",)] * 3


async def test_a_step_cannot_write_to_a_run_that_was_taken_over(store, run):
    flow, ran = counting(lambda: store.claim("run", force=True))
    with pytest.raises(OwnershipError):
        await flow.call(0, **run)
    assert len(ran) == 3
    assert await store.find("run", "r/2.0") and not await store.find("run", "r/3.0")


async def test_a_single_entry_brings_the_news_of_a_ping(store):
    lease = await store.claim("run", flow="flow")
    await store.ping("run")
    await store.append(lease, [("key", "body")])
    assert store.signals(lease).pings == 1


async def test_a_single_entry_renews_a_lease_that_is_due(store):
    lease = await store.claim("run", flow="flow")
    sql(store.path, "UPDATE loopwright_runs SET expires = 0")
    await store.append(lease, [("key", "body")])
    assert sql(store.path, "SELECT expires > 0 FROM loopwright_runs") == [(1,)]


@pytest.mark.parametrize("kind", [StoreError, OwnershipError])
async def test_a_failed_heartbeat_ends_a_run_only_if_the_lease_is_lost(store, monkeypatch, kind):
    monkeypatch.setattr(writer, "HEARTBEAT", 0.001)
    beats, third_beat = [], anyio.Event()

    class Failing(Wrapped):
        async def append(self, lease, entries):
            if entries or not beats:
                return await self.store.append(lease, entries)
            beats.append(lease)
            if len(beats) > 3:
                third_beat.set()
            raise kind("no heartbeat")

    async def step(text):
        beats.append("from now on")
        await third_beat.wait()
        return text

    with pytest.raises(OwnershipError) if kind is OwnershipError else nullcontext():
        assert (await as_agent(step).call("x", store=Failing(store))).output == "x"


@pytest.mark.parametrize("is_own", [False, True])
def test_a_run_that_its_event_loop_shuts_down_can_be_resumed(store, is_own):
    class Own(Wrapped):
        async def append(self, lease, entries):
            return await self.store.append(lease, entries)

    async def leave_it_running():
        nonlocal reached
        reached = asyncio.Event()
        tasks.append(asyncio.create_task(flow.call("", **options)))
        await reached.wait()

    reached, tasks = None, []
    options = {"store": Own(store) if is_own else store, "run_id": "run"}
    step = as_agent(lambda text: reached.set() or f"{text}.", blocking=False)
    flow = CycleFlow([step], cycles=5)
    asyncio.run(leave_it_running())  # which cancels every task, with the step's write under way
    assert tasks[0].cancelled()
    assert flow.call_sync("", **options).output == "....."


class Recording(SQLiteStore):
    async def append(self, lease, entries):
        self.written += entries
        return await super().append(lease, entries)


class Traced:
    """Stands for a method and has its attributes, as the wrappers of tracing libraries do."""

    def __init__(self, method, written):
        self.method, self.written = method, written

    def __getattr__(self, name):
        return getattr(self.method, name)

    def __call__(self, lease, entries):
        self.written += entries
        return self.method(lease, entries)


@pytest.mark.parametrize("way", ["subclass", "patched", "wrapper"])
async def test_an_append_of_ones_own_gets_every_entry(store, steps, way):
    written, own = [], store
    if way == "subclass":
        own = Recording(store.path)
        own.written = written
    else:
        own = Wrapped(store) if way == "wrapper" else store
        own.append = Traced(store.append, written)
    await SequentialFlow([steps("a"), steps("b")]).call("x", store=own, run_id="run")
    await own.aclose()
    entries = {key: body for key, body in dict(written).items() if not key.startswith("#[")}
    assert entries == {row.key: row.body for row in await store.read("run")} != {}


@pytest.mark.parametrize("fails", [False, True])
async def test_a_step_that_ends_during_a_write_waits_for_the_next_one(store, fails):
    class Held(Slow):
        async def append(self, lease, entries):
            is_aborted = await super().append(lease, entries)
            if fails and self.go.is_set():
                raise StoreError("The disk is full.")
            return is_aborted

    held, seen = Held(store, "first's value"), []

    async def first(_):
        return "first's value"

    async def second(_):
        await held.writing.wait()
        held.go.set()  # which takes effect only once this step waits for its own write
        return "second's value"

    async def look(value):
        seen.append(value in await contents(store))

    call = BroadcastFlow([first, as_agent(second) >> look]).call("x", store=held, run_id="run")
    if fails:
        with pytest.raises(StoreError, match="disk is full"):
            await call
        assert "second's value" not in await contents(store)
    else:
        await call
    assert seen == ([] if fails else [True])


async def test_no_heartbeat_follows_the_end_of_a_replay(store, steps, monkeypatch):
    monkeypatch.setattr(writer, "HEARTBEAT", 0.03)
    late = []

    class Distant(Wrapped):
        """Lets a release overtake a write, as a pool of connections may."""

        async def append(self, lease, entries):
            for _ in range(10):
                await anyio.lowlevel.checkpoint()
            late.append(lease.epoch in released)
            return await self.store.append(lease, entries)

        async def release(self, lease, status, **due):
            released.add(lease.epoch)
            await self.store.release(lease, status, **due)

    async def let_a_heartbeat_fall_due(_):
        time.sleep(0.03)
        for _ in range(turns):
            await anyio.lowlevel.checkpoint()

    released, flow = set(), steps("a").hook(after_call=let_a_heartbeat_fall_due)
    for turns in 0, 0, 1, 2:  # noqa: B007
        await flow.call("x", store=Distant(store), run_id="run")
    assert not any(late)
