import math
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
import tenacity
import trio.testing

from loopwright import (
    ConfigError,
    CycleFlow,
    Fallback,
    MapFlow,
    Result,
    Retry,
    Retrying,
    SequentialFlow,
    StoppedByLimit,
    Throttle,
    Timeout,
    Usage,
    as_agent,
    partial_result,
)
from tests.support.cancelling import every_cancellation

pytestmark = [pytest.mark.anyio, pytest.mark.steady_clock]


def failing(*errors):
    left = list(errors)

    async def flaky(message):
        if left:
            raise left.pop(0)
        return message

    return flaky


async def paid(message):
    return Result(message, usage=Usage(requests=1, cost=1))


def on_a_fake_clock(main):
    return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))


async def test_retry_counts_the_usage_of_failed_attempts():
    first, second = OSError(), OSError()
    result = await Retry(SequentialFlow([paid, failing(first, second)]), wait=0).call("ok")
    assert (result.output, result.usage.requests) == ("ok", 3)
    assert [step.error for step in result.steps] == [first, second, None]


async def test_retry_raises_the_last_failure_itself():
    last = OSError("last")
    with pytest.raises(OSError, match="last") as raised:
        await Retry(failing(OSError(), last), attempts=2, wait=0).call(0)
    assert raised.value is last
    assert last.__notes__ == ["in step retry/attempt 2/flaky"]


@pytest.mark.parametrize("on", [OSError, (OSError, EOFError), lambda e: isinstance(e, OSError)])
async def test_only_the_chosen_errors_are_caught(on):
    for policy in (lambda s: Retry(s, on=on, wait=0), lambda s: Fallback([s, paid], on=on)):
        assert (await policy(failing(OSError())).call(1)).output == 1
        with pytest.raises(KeyError):
            await policy(failing(KeyError())).call(1)


def test_a_tenacity_wait_is_used_as_it_is():
    async def main():
        flow = Retry(failing(OSError(), OSError()), wait=tenacity.wait_exponential(multiplier=10))
        await flow.call(0, on_event=events.append)
        return anyio.current_time()

    events = []
    assert on_a_fake_clock(main) == 30
    assert [(e.attempt, e.wait) for e in events if isinstance(e, Retrying)] == [(1, 10), (2, 20)]


async def test_fallback_takes_the_first_success_or_raises_the_last_failure():
    result = await Fallback([failing(OSError()), str, failing(KeyError())]).call(1)
    assert (result.output, len(result.steps)) == ("1", 2)
    with pytest.raises(KeyError):
        await Fallback([failing(OSError()), failing(KeyError())]).call(1)


async def test_a_timeout_cancels_and_can_be_retried():
    attempts = []

    async def slow_once(message):
        attempts.append(message)
        await anyio.sleep(math.inf if len(attempts) == 1 else 0)
        return message

    result = await Retry(Timeout(SequentialFlow([paid, slow_once]), 0.2), wait=0).call(1)
    error = result.steps[0].error
    assert (result.output, type(error), result.usage.requests) == (1, TimeoutError, 2)
    assert "'sequence' took longer than 0.2 seconds" in str(error)
    assert partial_result(error).output == 1


async def test_a_policy_ends_as_its_agent_did():
    cycle = CycleFlow([paid], observer=lambda _: "more", cycles=2)
    result = await Retry(Timeout(Throttle(Fallback([cycle]), 1), 60)).call(0)
    assert (result.stopped, result.completed) == (StoppedByLimit(2), False)
    assert (result.cycles, result.feedback, result.usage.requests) == (2, "more", 2)


def test_a_throttle_holds_across_runs_threads_and_event_loops():
    lock, running, peaks = threading.Lock(), [], []

    async def work(n):
        with lock:
            running.append(n)
            peaks.append(len(running))
        await anyio.sleep(0.005)
        running.remove(n)

    flow = MapFlow(Throttle(work, concurrency=3))

    def serve(backend):
        anyio.run(flow.call, range(20), backend=backend)

    with ThreadPoolExecutor() as pool:
        list(pool.map(serve, ["asyncio", "trio", "asyncio"]))
    assert (max(peaks), len(peaks)) == (3, 60)


def test_per_second_spaces_the_starts():
    async def when(_):
        return anyio.current_time()

    flow = MapFlow(Throttle(when, per_second=0.01))
    times = on_a_fake_clock(lambda: flow.call(range(4))).output
    assert sorted(times) == pytest.approx([0, 100, 200, 300], abs=5)


@every_cancellation
async def test_a_cancelled_call_gives_its_place_back(cancel):
    ready = anyio.Event()

    async def work(hang):
        if hang:
            ready.set()
            await anyio.sleep_forever()

    throttled = Throttle(work, concurrency=1)
    await cancel(MapFlow(throttled), [True] * 3, ready)
    assert (await throttled.call(False)).completed


async def test_a_throttled_agent_may_call_itself():
    async def countdown(n):
        return await throttled.call(n - 1) if n else "lift-off"

    throttled = Throttle(as_agent(countdown), concurrency=1)
    assert (await throttled.call(3)).output == "lift-off"


@pytest.mark.parametrize(
    "build",
    [
        lambda: Retry(str, attempts=0),
        lambda: Retry(str, on="OSError"),
        lambda: Retry(str, on=int),
        lambda: Retry(str, wait=-1),
        lambda: Fallback([]),
        lambda: Timeout(str, 0),
        lambda: Timeout(str, "5"),
        lambda: Throttle(str),
        lambda: Throttle(str, concurrency=0),
        lambda: Throttle(str, per_second=-1),
    ],
)
def test_a_wrong_configuration_is_refused(build):
    with pytest.raises(ConfigError):
        build()
