"""Waking an event loop from a store's thread."""

import asyncio
import gc
import os
import weakref
from contextvars import ContextVar
from threading import Thread

import anyio
import pytest

from loopwright import as_agent
from loopwright.core.runtime.doorbell import frequent_scheduler
from loopwright.stores import SQLiteStore

pytestmark = pytest.mark.anyio


async def add_one(number: int) -> int:
    return number + 1


async def test_more_callbacks_than_a_pipe_holds_all_run_in_order():
    schedule, ran, done = frequent_scheduler(), [], anyio.Event()

    def ring():
        for number in range(70_000):
            schedule(lambda number=number: ran.append(number))
        schedule(done.set)

    thread = Thread(target=ring)
    thread.start()
    thread.join()  # so that the loop takes none meanwhile
    await done.wait()
    assert ran == list(range(70_000))


def test_a_callback_that_raises_strands_no_other():
    async def main():
        reported, done = [], asyncio.Event()
        asyncio.get_running_loop().set_exception_handler(lambda _, about: reported.append(about))
        schedule = frequent_scheduler()
        schedule(lambda: 1 / 0)
        schedule(done.set)
        await asyncio.wait_for(done.wait(), 10)
        return [type(about["exception"]) for about in reported]

    assert asyncio.run(main()) == [ZeroDivisionError]


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux")
def test_runs_share_one_pipe_which_goes_with_their_loop(tmp_path):
    def pipes():
        gc.collect()
        links = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
        return {os.readlink(link) for link in links if os.path.lexists(link)} - before

    async def main():
        async with SQLiteStore(tmp_path / "runs.db") as store:
            await asyncio.gather(*(as_agent(add_one).call(n, store=store) for n in range(5)))
        return {name for name in pipes() if name.startswith("pipe:")}

    before = set()
    before = pipes()
    opened = asyncio.run(main())
    assert len(opened) == 1
    assert not opened & pipes()


def test_the_loop_keeps_no_variable_of_the_first_caller():
    class Secret:
        pass

    async def first(secret):
        ContextVar("secret").set(secret)
        frequent_scheduler()
        return weakref.ref(secret)

    async def main():
        kept = await asyncio.create_task(first(Secret()))
        await asyncio.sleep(0)
        gc.collect()
        return kept()

    assert asyncio.run(main()) is None


def test_a_run_needs_no_spare_descriptor(tmp_path, monkeypatch):
    def refuse():
        raise OSError("Too many open files")

    monkeypatch.setattr(os, "pipe", refuse)
    with SQLiteStore(tmp_path / "runs.db") as store:
        assert asyncio.run(as_agent(add_one).call(1, store=store)).output == 2
