import asyncio
import itertools

import anyio
import pytest

from loopwright import (
    BranchFlow,
    BroadcastFlow,
    ConfigError,
    CycleFlow,
    LoopwrightError,
    MapFlow,
    Race,
    SequentialFlow,
    partial_result,
)
from loopwright.stores import SQLiteStore
from tests.support.cancelling import no_task_left

pytestmark = [pytest.mark.anyio, pytest.mark.steady_clock]


async def fail(_):
    raise ValueError("cause")


async def double(n):
    return n * 2


async def test_branches_run_at_once_and_return_in_declared_order():
    second_done = anyio.Event()

    async def first(n):
        await second_done.wait()
        return n

    async def second(n):
        second_done.set()
        return {"n": n}

    result = await BroadcastFlow([first, second]).call(1)
    assert result.output == [1, {"n": 1}]
    assert [step.name for step in result.steps] == ["first", "second"]
    assert (await BroadcastFlow([first, second], separator="|").call(1)).output == '1|{"n": 1}'


async def test_collect_puts_the_error_in_its_place():
    result = await SequentialFlow([BroadcastFlow([double, fail, str], errors="collect")]).call(1)
    value, error, text = result.output
    assert (value, type(error), text) == (2, ValueError, "1")
    assert error.__notes__ == ["in step sequence/broadcast/fail"]
    assert [step.error for step in result.steps[0].steps] == [None, error, None]


async def test_the_first_failure_surfaces_as_itself_after_its_siblings_clean_up():
    started, log = anyio.Event(), []

    async def slow(_):
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.02)
            log.append("cleaned up")
            raise OSError("a second error, in the clean-up")

    async def late(n):
        await started.wait()
        await fail(n)

    async with no_task_left():
        with pytest.raises(ValueError, match="cause") as raised:
            await SequentialFlow([BroadcastFlow([slow, BroadcastFlow([late, double])])]).call(1)
    assert log == ["cleaned up"]
    assert len(raised.value.__notes__) == 1
    assert partial_result(raised.value).name == "sequence"


@pytest.mark.parametrize("broadcast", [True, False])
async def test_concurrency_is_kept_to(broadcast):
    running, peaks = set(), []

    async def work(n):
        running.add(token := object())
        peaks.append(len(running))
        await anyio.sleep(0.005)
        running.remove(token)
        return n

    if broadcast:
        assert (await BroadcastFlow([work] * 100, concurrency=5).call(1)).output == [1] * 100
    else:
        assert (await MapFlow(work, concurrency=5).call(range(100))).output == list(range(100))
    assert max(peaks) == 5


async def test_a_map_reads_lazily_and_stops_reading_at_a_failure():
    items, others_done = itertools.count(), anyio.Event()

    async def work(n):
        if n == 10:
            await others_done.wait()
            await fail(n)
        elif n == 11:  # read only once the last item before the failing one has finished
            others_done.set()
            await anyio.sleep_forever()
        return n

    with pytest.raises(ValueError, match="cause") as raised:
        await MapFlow(work, concurrency=2).call(items)
    assert next(items) <= 13
    assert partial_result(raised.value).output == list(range(10))
    assert raised.value.__notes__ == ["in step map/item 11/work"]


async def test_a_map_takes_async_and_empty_iterables_and_keeps_all_its_results():
    async def items():
        for n in range(1500):
            yield n

    assert len((await MapFlow(double).call(items())).steps) == 1500
    assert (await MapFlow(double).call([])).output == []


async def test_an_iterable_that_fails_is_no_item_to_collect():
    with pytest.raises(ZeroDivisionError):
        await MapFlow(double, errors="collect").call(1 / n for n in (1, 0))


@pytest.mark.parametrize("message", ["text", b"bytes", {"a": 1}, 3])
async def test_a_map_refuses_what_is_no_list_of_items(message):
    with pytest.raises(ConfigError, match="iterable of items"):
        await MapFlow(double).call(message)


async def test_a_loop_that_was_cut_short_shows_in_the_flows_around_it():
    capped = CycleFlow([double], until=lambda n: n > 5)
    assert (await MapFlow(SequentialFlow([capped])).call([5, 5])).completed
    assert not (await MapFlow(SequentialFlow([capped])).call([5, 1])).completed


@pytest.mark.parametrize(("key", "output"), [("a", 4), (" A.\n", 4), (True, "2"), ([], -2)])
async def test_a_branch_gets_the_original_message(key, output):
    flow = BranchFlow(lambda _: key, {"a": double, True: str}, default=lambda n: -n)
    assert (await flow.call(2)).output == output


async def test_an_unknown_key_lists_the_known_ones():
    with pytest.raises(
        LoopwrightError, match=r"'billing', 'sales'. Did you mean 'billing'"
    ) as raised:
        await BranchFlow(lambda _: "biling", {"billing": str, "sales": str}).call(1)
    assert partial_result(raised.value).output is None


@pytest.mark.parametrize(
    "build",
    [
        lambda: BroadcastFlow([]),
        lambda: BroadcastFlow([str], concurrency=0),
        lambda: BroadcastFlow([str], separator=1),
        lambda: MapFlow(str, concurrency=-1),
        lambda: MapFlow(str, errors="ignore"),
        lambda: MapFlow([str]),
        lambda: BranchFlow(str, {}),
        lambda: BranchFlow(str, [str]),
    ],
)
def test_a_wrong_configuration_is_refused(build):
    with pytest.raises(ConfigError):
        build()


async def await_cancelled_task(n):
    if n == 1:
        task = asyncio.ensure_future(asyncio.sleep(9))
        task.cancel()
        await task
    return n


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("items", [[1], [1, 2, 3]])
async def test_a_stray_cancellation_is_collected_as_its_items_failure(tmp_path, items):
    seen = []
    flow = MapFlow(
        SequentialFlow([lambda n: seen.append(n) or n, await_cancelled_task]), errors="collect"
    )
    async with SQLiteStore(tmp_path / "runs.db") as store:
        results = [
            await flow.call(items),
            await flow.call(items, store=store, run_id="run"),
            await flow.resume("run", store=store),
        ]
    for result in results:
        assert "awaiting a cancelled task" in str(result.output[0])
        assert (result.output[1:], result.completed) == (items[1:], False)
    assert sorted(seen) == sorted(items * 2)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_stray_cancellation_loses_a_race():
    assert (await Race([await_cancelled_task, double], stagger=5).call(1)).output == 2


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("items", [[9], [9, 9]])
async def test_a_real_cancellation_is_not_collected(items):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await MapFlow(anyio.sleep, errors="collect").call(items)
