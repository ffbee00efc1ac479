"""Who may write to a run, and how it is stopped."""

import json
import math

import anyio
import pytest

from loopwright import (
    CycleFlow,
    Fallback,
    OwnershipError,
    Paused,
    RunAbortedError,
    StoppedByAbort,
    StoreError,
    as_agent,
    ask,
    partial_result,
)
from loopwright.core.journal import writer
from loopwright.stores import SQLiteStore
from tests.support.cancelling import by_abort, every_cancellation, no_task_left
from tests.support.journals import Dying, Slow, contents, status
from tests.support.stores import locked, sql

pytestmark = [pytest.mark.anyio, pytest.mark.steady_clock]


def waiting():
    begun, go = anyio.Event(), anyio.Event()

    async def wait(text):
        begun.set()
        await go.wait()
        return text

    return as_agent(wait), begun, go


async def test_a_second_owner_is_refused(run):
    wait, begun, go = waiting()
    async with wait.start("x", **run) as first:
        await begun.wait()
        with pytest.raises(OwnershipError, match="in use"):
            await wait.call("x", **run)
        go.set()
        assert (await first.result()).output == "x"


async def test_an_owner_that_was_replaced_writes_and_starts_nothing_more(steps, store, run):
    wait, begun, go = waiting()
    async with (Fallback([wait, steps("backup")]) >> steps("b")).start("x", **run) as stale:
        await begun.wait()
        await store.claim("run", force=True)
        before = await contents(store)
        go.set()
        with pytest.raises(OwnershipError):
            await stale.result()
    assert (await contents(store), await status(store), steps.runs) == (before, "running", {})


async def test_abort_ends_a_run_that_is_waiting(steps, store, run, monkeypatch):
    monkeypatch.setattr(writer, "HEARTBEAT", 0.01)
    wait, begun, _ = waiting()
    flow = steps("a") >> wait
    async with flow.start("x", **run) as live:
        await begun.wait()
        async with SQLiteStore(store.path) as elsewhere:
            await elsewhere.abort("run")
        result = await live.result()
    assert (result.output, result.stopped) == ("x a", StoppedByAbort())
    with pytest.raises(RunAbortedError):
        await flow.call("x", **run)


async def test_abort_ends_an_endless_cycle_at_its_next_write(store, run):
    async def count(number):
        if number == 5:
            await store.abort("run")
        return number + 1

    result = await CycleFlow([count], cycles=math.inf).call(0, **run)
    assert (result.stopped, await status(store)) == (StoppedByAbort(), "aborted")
    assert result.output in (5, 6)


async def test_a_deleted_run_starts_afresh_with_new_question_ids(store, run):
    ids = set()
    for _ in range(2):
        with pytest.raises(Paused) as pause:
            await as_agent(ask).call("Q", **run)
        ids.add(pause.value.questions[0].id)
        await store.delete("run")
    assert len(ids) == 2


async def test_the_flow_moves_on_only_when_the_write_is_done(steps, store):
    slow = Slow(store, '"x a"')
    async with (steps("a") >> steps("b")).start("x", store=slow) as run:
        await slow.writing.wait()
        await anyio.wait_all_tasks_blocked()
        assert steps.runs == {"a": 1}
        slow.go.set()
        await run.result()


@every_cancellation
@pytest.mark.parametrize("during", ['"nonce"', '"x a"'])
async def test_a_cancellation_cannot_interrupt_a_write(cancel, during, steps, store, run):
    slow, flow = Slow(store, during), steps("a") >> steps("b")

    async def let_go():
        await slow.writing.wait()
        await anyio.sleep(0.02)
        slow.go.set()

    async with no_task_left(), anyio.create_task_group() as tasks:
        tasks.start_soon(let_go)
        await cancel(flow, "x", slow.writing, store=slow, run_id="run")
        assert during in await contents(store)
    assert "b" not in steps.runs
    if cancel is by_abort:
        assert await status(store) == "aborted"
    else:
        assert await status(store) != "running"
        assert (await flow.call("x", **run)).output == "x a b"
        assert steps.runs == {"a": 1, "b": 1}


async def test_waiting_for_a_locked_store_can_be_cancelled(steps, store, run):
    await store.runs()
    with locked(store.path), anyio.move_on_after(0.05) as scope:
        await steps("a").call("x", **run)
    assert scope.cancelled_caught
    assert (await steps("a").call("x", **run)).output == "x a"


async def test_a_failed_write_ends_the_run_even_if_a_step_swallows_it(steps, store, run):
    @as_agent
    async def flow(text):
        for name in "abc":
            try:
                text = (await steps(name).call(text)).output
            except Exception:
                continue
        return text

    with pytest.raises(StoreError, match="died"):
        await flow.call("x", store=Dying(store, 2), run_id="run")
    assert (await flow.call("x", **run)).output == "x a b c"
    assert steps.runs == {"a": 1, "b": 2, "c": 1}


async def test_a_failed_write_is_not_wrapped_by_a_steps_task_group(steps, store):
    @as_agent
    async def flow(text):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(steps("a", at_most_once=True).call, text)

    with pytest.raises(StoreError, match="died"):
        await flow.call("x", store=Dying(store, 2))


@pytest.mark.parametrize("key", ["run", "r/0.0"])
@pytest.mark.parametrize("body", ["{", "[]", "{}"])
async def test_a_damaged_entry_is_reported(key, body, steps, store, run):
    flow = steps("a") >> steps("b")
    await flow.call("x", **run)
    edit = f"body = '{body}', checksum = NULL"  # as in format 1, which has no checksums
    sql(store.path, f"UPDATE loopwright_entries SET {edit} WHERE key = '{key}'")
    with pytest.raises(StoreError, match=f"entry '{key}' of run 'run' is damaged"):
        await flow.call("x", **run)
    assert steps.runs == {"a": 1, "b": 1}


async def test_a_newer_format_is_refused_untouched(steps, store, run):
    await steps("a").call("x", **run)
    header = json.dumps({"format": 4})
    lease = await store.claim("run")
    await store.append(lease, [("run", header)])
    await store.release(lease, "finished")
    before = await contents(store)
    with pytest.raises(StoreError, match=r"format 4.*Upgrade"):
        await steps("a").call("x", **run)
    assert (await contents(store), await status(store)) == (before, "finished")


async def test_a_cancelled_stored_run_keeps_its_work_so_far(steps, run):
    async def cancel(_):
        scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        try:
            await (steps("first") >> cancel).call("go", **run)
        except anyio.get_cancelled_exc_class() as error:
            work = partial_result(error)
            raise
    assert work.output == "go first"
