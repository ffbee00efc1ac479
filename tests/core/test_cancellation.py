import asyncio
import math
import threading

import anyio
import pytest

from loopwright import (
    BroadcastFlow,
    ConfigError,
    CycleFlow,
    Fallback,
    LoopwrightError,
    Result,
    Retry,
    SequentialFlow,
    StoppedByAbort,
    Timeout,
    Usage,
    as_agent,
    partial_result,
)
from tests.support.cancelling import every_cancellation, no_task_left

pytestmark = [pytest.mark.anyio, pytest.mark.steady_clock]


async def add(n):
    return n + 1


def hang_at(value, ready):
    async def work(n):
        if n == value:
            ready.set()
            await anyio.sleep_forever()
        return Result(n + 1, usage=Usage(requests=1, cost=1))

    return work


@every_cancellation
async def test_it_reaches_the_deepest_step_and_nothing_runs_after(cancel):
    ready, log = anyio.Event(), []

    async def member(_):
        try:
            ready.set()
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.01)
            log.append("cleaned up")

    team = BroadcastFlow([Fallback([Retry(member, on=BaseException), log.append]), add])
    flow = SequentialFlow([CycleFlow([team], cycles=3), log.append]).hook(on_error=log.append)
    async with no_task_left():
        await cancel(flow, 0, ready)
    assert log == ["cleaned up"]


@every_cancellation
async def test_an_endless_cycle_that_never_waits_is_cancelled_and_starves_nobody(cancel):
    ready = anyio.Event()

    async def spin(n):
        if n == 5000:
            ready.set()
        return n + 1

    async with no_task_left():
        await cancel(SequentialFlow([CycleFlow([spin], cycles=math.inf)]), 0, ready)
    assert ready.is_set()


async def test_an_endless_cycle_that_never_waits_starves_no_thread():
    async def spin(n):
        return n + 1

    async with anyio.create_task_group() as group:
        group.start_soon(CycleFlow([spin], cycles=math.inf).call, 0)
        with anyio.move_on_after(30) as guard:
            await CycleFlow([lambda n: n + 1], cycles=50).call(0)
        group.cancel_scope.cancel()
    assert not guard.cancel_called


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_asyncio_timeout_keeps_the_work_so_far():
    with pytest.raises(TimeoutError) as raised:
        async with asyncio.timeout(0.05):
            await CycleFlow([add], cycles=math.inf).call(0)
    work = partial_result(raised.value)
    assert work.output == work.cycles > 0


@pytest.mark.parametrize(("stuck", "output"), [(0, None), (1, 1), (3, 3)])
async def test_abort_gives_the_last_finished_cycle_or_step(stuck, output):
    ready = anyio.Event()
    work = hang_at(stuck, ready)
    async with SequentialFlow([work, CycleFlow([work], cycles=9), str]).start(0) as run:
        await ready.wait()
        assert not run.done
        run.abort()
        result = await run.result()
    assert (result.output, result.stopped, result.completed) == (output, StoppedByAbort(), False)
    assert result.usage.requests == stuck
    assert run.done


async def test_no_step_starts_after_an_abort():
    ran = []

    async def note(n):
        ran.append(n)

    async with SequentialFlow([note]).start(0) as run:
        run.abort()
        assert (await run.result()).stopped == StoppedByAbort()

    async def pull_the_plug(n):
        run.abort()
        return n + 1

    async with SequentialFlow([pull_the_plug, note]).start(0) as run:
        assert (await run.result()).output == 1
    assert ran == []


async def test_abort_works_from_a_thread_which_is_then_abandoned():
    release = threading.Event()

    def plain(_):
        run.abort()
        release.wait(10)

    async with as_agent(plain).start(0) as run:
        assert (await run.result()).stopped == StoppedByAbort()
    release.set()


async def test_aborting_a_nested_run_does_not_end_its_parent():
    ready = anyio.Event()

    async def supervisor(n):
        async with CycleFlow([hang_at(2, ready)], cycles=9).start(n) as run:
            await ready.wait()
            run.abort()
            return (await run.result()).output

    result = await SequentialFlow([supervisor, add]).call(0)
    assert (result.output, result.stopped, result.usage.requests) == (3, None, 2)


async def test_aborting_a_finished_run_changes_nothing():
    async with as_agent(add).start(0) as run:
        await run.result()
        run.abort()
    assert ((await run.result()).output, (await run.result()).stopped) == (1, None)


@every_cancellation
async def test_it_waits_for_an_at_most_once_step(cancel):
    ready, log = anyio.Event(), []

    @as_agent(at_most_once=True)
    async def pay(_):
        ready.set()
        await anyio.sleep(0.02)
        log.append("paid")

    async def after(_):
        log.append("went on")

    async with no_task_left():
        await cancel(SequentialFlow([pay, after]), 0, ready)
    assert log == ["paid"]


async def test_a_run_inside_an_async_generator_leaves_the_consumer_whole():
    async def events():
        async with CycleFlow([add], cycles=math.inf).stream(0) as run:
            async for event in run:
                yield event

    async with no_task_left():
        source = events()
        with anyio.move_on_after(10):
            await anext(source)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await source.aclose()
        await anyio.sleep(0)


async def test_an_error_surfaces_at_result_or_else_where_the_block_ends(caplog):
    async def fail(_):
        raise KeyError("lost")

    async with as_agent(fail).start(0) as run:
        with pytest.raises(KeyError):
            await run.result()
    assert not caplog.records
    with pytest.raises(KeyError, match="lost"):
        async with as_agent(fail).start(0) as run:
            await anyio.wait_all_tasks_blocked()
    assert not caplog.records
    with pytest.raises(OSError, match="the block's own"):
        async with as_agent(fail).start(0) as run:
            await anyio.wait_all_tasks_blocked()
            raise OSError("the block's own")
    assert "lost" in caplog.text


async def test_misuse_of_the_handle_names_the_fix():
    agent = as_agent(hang_at(0, anyio.Event()))
    with pytest.raises(ConfigError, match="async with flow.start"):
        await agent.start(0)
    with pytest.raises(ConfigError, match="async with flow.stream"):
        aiter(agent.stream(0))
    async with agent.start(0) as run:
        with pytest.raises(ConfigError, match="flow.stream"):
            aiter(run)
    with pytest.raises(LoopwrightError, match="inside the block"):
        await run.result()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_task_cancel_during_a_timeouts_clean_up_is_not_swallowed():
    async def slow(_):
        try:
            await anyio.sleep_forever()
        finally:
            task.cancel()
            with anyio.CancelScope(shield=True):
                await anyio.sleep(1)

    task = asyncio.create_task(Fallback([Timeout(slow, 0.05), add]).call(0))
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_shutdown_that_cancels_every_task_does_not_hang_a_run():
    before = asyncio.all_tasks()
    async with as_agent(add).start(0) as run:
        for task in asyncio.all_tasks() - before:
            task.cancel()
    assert run.done


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_timeout_round_a_started_run_keeps_the_work_so_far():
    flow = CycleFlow([hang_at(2, anyio.Event())], cycles=9)
    with pytest.raises(TimeoutError) as raised:
        async with asyncio.timeout(0.2), flow.start(0) as run:
            await run.result()
    assert partial_result(raised.value).output == 2
