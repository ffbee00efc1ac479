"""Requests and attempts that arrive at an awkward moment."""

import asyncio
import threading

import anyio
import pytest

from loopwright import OwnershipError, SequentialFlow
from loopwright.core.runtime.background import in_background
from loopwright.temporal import Fleet, Worker
from loopwright.temporal.ownership import WorkerStore
from tests.support.fleet import until

pytestmark = [pytest.mark.anyio, pytest.mark.services]


async def test_a_resume_between_a_failure_and_the_news_of_it_is_not_lost(site, fleet, store):
    failures, released, resumed = [ValueError("once")], anyio.Event(), anyio.Event()

    class SlowToReport:
        async def release(self, lease, status, **due):
            await store.release(lease, status, **due)
            released.set()
            await resumed.wait()

        def __getattr__(self, name):
            return getattr(store, name)

    async def fragile(message):
        if failures:
            raise failures.pop()
        return message

    await fleet.start("fragile", "a", run_id="job")
    async with Worker([fragile], **site | {"store": SlowToReport()}):
        await released.wait()
        await fleet.resume("job")
        resumed.set()
        assert (await fleet.result("job")).output == "a"


async def test_starting_a_live_run_again_does_not_retry_its_failure(site, fleet):
    tries, started, go = [], anyio.Event(), anyio.Event()

    async def fragile(message):
        tries.append(message)
        started.set()
        await go.wait()
        raise ValueError("always")

    async with Worker([fragile], **site):
        await fleet.start("fragile", "a", run_id="job")
        await started.wait()
        await fleet.start("fragile", "a", run_id="job")
        go.set()
        with pytest.raises(ValueError, match="always"):
            await fleet.result("job")
    assert tries == ["a"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_attempt_that_was_given_up_does_not_take_the_run_back(site, anyio_backend):
    """A frozen worker is still sent the tasks that it polled for, and finds them when it wakes."""
    from temporalio import activity, client, worker

    calls, woken, over = [], threading.Event(), threading.Event()

    class Freeze(worker.ActivityInboundInterceptor):
        async def execute_activity(self, given):
            if (attempt := activity.info().attempt) == 1:
                raise RuntimeError("lost")
            try:
                if attempt == 2:
                    await until(woken.is_set)
                return await super().execute_activity(given)
            finally:
                over.set()

    class Intercept(client.Interceptor, worker.Interceptor):
        def intercept_activity(self, following):
            return Freeze(following)

    async def slow(message):
        calls.append(message)
        woken.set()
        await until(over.is_set)

    site["temporal"] = await in_background(
        lambda: client.Client.connect(site["temporal"], interceptors=[Intercept()])
    )
    fleet = Fleet(**site, takeover=5)
    async with Worker([slow], **site):
        await fleet.result(await fleet.start("slow", "a", run_id="job"))
    assert calls == ["a"]
    assert (await site["store"].claim("job")).epoch == 3  # after its start and the third attempt


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_replaced_caller_leaves_the_remote_run_to_its_successor(
    site, fleet, store, anyio_backend
):
    started, go = anyio.Event(), anyio.Event()

    async def slow(message):
        started.set()
        await go.wait()
        return message

    outer = SequentialFlow([fleet.flow("slow")])
    async with Worker([slow], **site, grace=0):
        stale = asyncio.create_task(outer.call("a", store=store, run_id="job"))
        await started.wait()
        await store.claim("job", force=True)
        stale.cancel()
        await asyncio.gather(stale, return_exceptions=True)
        go.set()
        [_, remote] = await store.runs()
        assert (await fleet.result(remote.run_id)).output == "a"


async def test_a_replaced_worker_cannot_take_a_nested_run_from_its_successor(store):
    stale, successor = WorkerStore(store, force=True), WorkerStore(store, force=True)
    await stale.claim("outer", flow="f")
    await successor.claim("outer")
    inner = await successor.claim("inner", flow="g")
    with pytest.raises(OwnershipError):
        await stale.claim("inner")
    await store.append(inner, [])


async def test_a_queue_and_a_run_id_cannot_spell_another_pair(site):
    queue = site.pop("task_queue")
    await Fleet(**site, task_queue=queue).start("upper", "theirs", run_id="eu/job")
    site["task_queue"] = f"{queue}/eu"
    fleet = Fleet(**site)
    async with Worker([str.upper], **site):
        with anyio.fail_after(30):
            assert (await fleet.result(await fleet.start("upper", "a", run_id="job"))).output == "A"
