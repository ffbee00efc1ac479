"""The log behind a memory, and the lock that its callers take."""

import anyio
import pytest

from loopwright import OwnershipError
from loopwright.stores import open_store
from tests.support.stores import process, together

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("empty_store_file")]


async def write(store, seen, *rows, remove=(), generation="g", **options):
    return await store.write_log("ann", seen, rows, remove=remove, generation=generation, **options)


async def test_a_log_grows_only_from_what_its_writer_has_seen(store):
    for revision in 0, 2:
        seen = await store.read_log("ann")
        won = await together(*(write(store, seen, f"{n}", "x") for n in range(8)))
        assert sorted(won) == [False] * 7 + [True]
        rows = [(revision + 1, str(won.index(True))), (revision + 2, "x")]
        assert await store.read_log("ann", after=revision) == ("g", revision + 2, None, rows)
    seen = await store.read_log("ann")
    assert not await write(store, seen._replace(generation="older"), "y")
    assert await write(store, seen, "y", remove=[1, 3], generation="h")
    assert await store.read_log("ann", limit=2) == ("h", 5, None, [(2, "x"), (4, "x")])
    assert (await store.read_log("bob")).rows == []


async def test_of_two_equal_writes_only_one_succeeds(store):
    seen = await store.read_log("ann")
    assert [await write(store, seen, "hello") for _ in range(2)] == [True, False]


@pytest.mark.parametrize("fate", ["claimed again", "deleted", "deleted and its id reused"])
async def test_a_write_is_refused_once_its_run_is_no_longer_the_writers(store, fate):
    lease = await store.claim("job", flow="f")
    await store.release(lease, "cancelled")
    assert await write(store, await store.read_log("ann"), "late", lease=lease)
    if "deleted" in fate:
        await store.delete("job")
        await anyio.sleep(0.002)  # a clock's tick
    if fate != "deleted":
        await store.claim("job", flow="f")
    with pytest.raises(OwnershipError):
        await write(store, await store.read_log("ann"), "stale", lease=lease)
    assert (await store.read_log("ann")).rows == [(1, "late")]


async def test_one_caller_has_the_lock_until_it_ends(store):
    locks = [store.memory_lock("ann") for _ in range(8)]
    taken = await together(*(lock.acquire() for lock in locks))
    assert sorted(taken) == [False] * 7 + [True]
    holder, waiter = locks[taken.index(True)], locks[taken.index(False)]
    assert await holder.acquire() and await store.memory_lock("bob").acquire()
    await waiter.release()
    assert not await waiter.acquire()
    await holder.release()
    assert await waiter.acquire()


async def test_a_dead_process_loses_its_lock_at_once(store, location):
    with process(location, "print(await store.memory_lock('ann').acquire()); input()") as child:
        assert child.stdout.readline() == "True\n"
        assert not await store.memory_lock("ann").acquire()
    assert await store.memory_lock("ann").acquire()


async def test_a_lock_that_is_not_renewed_lapses(store, location):
    async with type(open_store(location))(location, lease=0.05) as brief:
        assert await brief.memory_lock("ann").acquire()
    await anyio.sleep(0.06)
    assert await store.memory_lock("ann").acquire()
