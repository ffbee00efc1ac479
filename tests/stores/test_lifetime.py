"""Stores across event loops, threads, locks, forks and exits."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from loopwright import ConfigError, StoreError
from loopwright.stores import PostgresStore, SQLiteStore, open_store, pool
from tests.support.stores import locked, pairs, process


def test_one_store_serves_many_loops_and_threads(store):
    async def work(run_id):
        lease = await store.claim(run_id, flow="f")
        for n in range(10):
            await store.append(lease, [(f"{n}", run_id)])
        return await pairs(store, run_id)

    def in_own_loop(n):
        return anyio.run(work, f"job {n}", backend=["asyncio", "trio"][n % 2])

    with ThreadPoolExecutor(4) as threads:
        journals = list(threads.map(in_own_loop, range(8)))
    assert journals == [[(f"{n}", f"job {job}") for n in range(10)] for job in range(8)]


def threads_started_by(call):
    before = set(threading.enumerate())
    anyio.run(call)
    return {t for t in set(threading.enumerate()) - before if t.name == "loopwright-store"}


def test_closing_ends_the_threads_and_the_store_still_works(store):
    for _ in range(2):
        [thread] = threads_started_by(store.runs)
        store.close()
        assert not thread.is_alive()


def test_an_idle_store_lets_go_by_itself(store, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.3)
    [thread] = threads_started_by(store.runs)
    thread.join(30)
    assert not thread.is_alive()
    assert anyio.run(store.runs) == []


def test_a_process_that_never_closes_exits_without_a_word(location):
    body = """
        from loopwright.stores import pool
        pool.IDLE_SECONDS = 1000
        await store.claim("job", flow="f")
    """
    with process(location, body) as child:
        assert child.communicate(timeout=60) == ("", None)
        assert child.returncode == 0


def test_a_second_interrupt_while_closing_does_not_block_exit(location):
    body = """
        def interrupt(turns):
            asyncio.get_running_loop().call_soon(interrupt, turns - 1) if turns else sys.exit(3)
        async with store:
            await store.runs()
            try:
                interrupt(1)
                await asyncio.Event().wait()
            finally:
                interrupt(4)
    """
    with process(location, body) as child:
        assert child.wait(timeout=20) == 3


def test_a_forked_child_can_use_the_store_but_does_not_own_the_parents_run(location):
    body = """
        import threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        lease = await store.claim("job", flow="f")
        async def child():
            await store.claim("child's", flow="f")
            try:
                await store.claim("job")
            except OwnershipError:
                print("refused")
        if (pid := os.fork()) == 0:
            thread = threading.Thread(target=asyncio.run, args=[child()])
            thread.start()
            thread.join()
            os._exit(0)
        os.waitpid(pid, 0)
        await store.append(lease, [("a", "1")])
        print((await store.claim("child's")).epoch)
    """
    with process(location, body) as child:
        assert child.communicate(timeout=60)[0] == "refused\n2\n"


@pytest.mark.anyio
async def test_a_write_waits_for_a_lock_while_the_loop_and_reads_go_on(store, location):
    lease = await store.claim("job", flow="f")
    async with anyio.create_task_group() as group:
        with locked(location):
            group.start_soon(store.append, lease, [("a", "1")])
            await anyio.wait_all_tasks_blocked()
            assert await pairs(store, "job") == []
    assert await pairs(store, "job") == [("a", "1")]


@pytest.mark.anyio
async def test_a_lock_that_stays_is_an_error_and_strands_nothing(location):
    kind = PostgresStore if "://" in location else SQLiteStore
    async with kind(location, timeout=0.01) as store:
        lease = await store.claim("job", flow="f")
        await store.append(lease, [("a", "1")])
        with locked(location), pytest.raises(StoreError, match=r"locked.*raise timeout="):
            await store.release(lease, "failed")
        await store.claim("job")  # although the release never reached the database
        assert await pairs(store, "job") == [("a", "1")]


@pytest.mark.anyio
async def test_a_write_cancelled_by_a_scope_does_not_land_later(store, location):
    lease = await store.claim("job", flow="f")
    with locked(location), anyio.move_on_after(0.05) as scope:
        await store.append(lease, [("a", "1")])
    await store.aclose()
    assert scope.cancelled_caught
    assert await pairs(store, "job") == []


async def cancel_twice(store, location):
    lease = await store.claim("job", flow="f")
    with locked(location):
        task = asyncio.create_task(store.append(lease, [("a", "1")]))
        for _ in range(2):
            await anyio.wait_all_tasks_blocked()
            task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    await store.aclose()
    return await pairs(store, "job")


def test_a_write_cancelled_with_its_task_does_not_land_later(store, location):
    assert asyncio.run(cancel_twice(store, location)) == []


@pytest.mark.parametrize(
    "text", ["mysql://u:hunter2@h/db", "postgresql:/u:hunter2@h/db", "Server=h;password=hunter2"]
)
def test_a_mistyped_url_is_neither_a_file_name_nor_shown(text):
    with pytest.raises(ConfigError, match="postgresql://") as caught:
        open_store(text)
    assert "hunter2" not in str(caught.value)
