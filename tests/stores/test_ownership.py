"""One owner at a time, and who counts as alive."""

import json
import os
import signal

import anyio
import pytest

from loopwright import OwnershipError, StoreError
from loopwright.stores import PostgresStore, SQLiteStore, open_store
from tests.support.stores import locked, pairs, process, sql, together

pytestmark = pytest.mark.anyio

HOLD = """
    await store.append(await store.claim("job", flow="f"), [("a", "1")])
    print("holding")
    input()
"""
FIELDS = ["host", "space", "pid", "started", "token"]


def edit_owner(location, **changes):
    [(text,)] = sql(location, "SELECT owner FROM loopwright_runs")
    owner = dict(zip(FIELDS, json.loads(text), strict=True)) | changes
    sql(location, f"UPDATE loopwright_runs SET owner = '{json.dumps(list(owner.values()))}'")


def expire(location):
    sql(location, "UPDATE loopwright_runs SET expires = expires - 16")


async def test_of_simultaneous_claims_in_one_process_one_wins(store, location):
    with open_store(location) as second:
        outcomes = await together(*(s.claim("job", flow="f") for s in [store, second] * 4))
    refused = [outcome for outcome in outcomes if isinstance(outcome, OwnershipError)]
    assert len(refused) == 7
    assert f"process {os.getpid()}" in str(refused[0])


async def test_a_forced_claim_fences_the_old_owner(store):
    old = await store.claim("job", flow="f")
    new = await store.claim("job", force=True)
    with pytest.raises(OwnershipError, match="no longer owns run 'job'"):
        await store.append(old, [("a", "stale")])
    with pytest.raises(OwnershipError):
        await store.release(old, "failed")
    await store.append(new, [("b", "fresh")])
    assert await pairs(store, "job") == [("b", "fresh")]
    assert (await store.run("job")).status == "running"


async def test_a_released_lease_is_no_good_even_for_a_new_run_of_that_id(store):
    old = await store.claim("job", flow="f")
    await store.release(old, "failed")
    with pytest.raises(OwnershipError):
        await store.release(old, "finished")
    await store.delete("job")
    await store.claim("job", flow="f")
    with pytest.raises(OwnershipError):
        await store.append(old, [("a", "stale")])


async def test_a_local_owner_lives_no_longer_than_its_process(store, location):
    with process(location, HOLD) as owner:
        assert owner.stdout.readline() == "holding\n"
        owner.send_signal(signal.SIGSTOP)
        with pytest.raises(OwnershipError, match=f"process {owner.pid}"):
            await store.claim("job")
        sql(location, "UPDATE loopwright_runs SET expires = expires + 1000")
    assert (await store.claim("job")).before.status == "running"
    assert await pairs(store, "job") == [("a", "1")]


async def test_a_lapsed_lease_lapses_although_its_process_lives(store, location):
    with process(location, HOLD) as owner:
        assert owner.stdout.readline() == "holding\n"
        expire(location)
        await store.delete("job")


async def test_a_release_that_an_outage_defeated_is_tried_again(location):
    kind = PostgresStore if "://" in location else SQLiteStore
    async with kind(location, timeout=0.1) as store:
        lease = await store.claim("job", flow="f")
        with locked(location), pytest.raises(StoreError, match="locked"):
            await store.release(lease, "failed")
        with anyio.fail_after(10):
            while sql(location, "SELECT status, owner FROM loopwright_runs") != [("failed", None)]:
                await anyio.sleep(0.05)


async def test_a_zombie_owns_nothing(store, location):
    with process(location, HOLD) as owner:
        assert owner.stdout.readline() == "holding\n"
        owner.kill()
        os.waitid(os.P_PID, owner.pid, os.WEXITED | os.WNOWAIT)
        assert (await store.claim("job")).epoch == 2


@pytest.mark.parametrize("pid", [os.getpid, os.getppid])
async def test_a_reused_pid_is_not_the_owner(store, location, pid):
    await store.claim("job", flow="f")
    edit_owner(location, pid=pid(), started="-1")
    assert (await store.claim("job")).epoch == 2


@pytest.mark.parametrize("place", [{"host": "far"}, {"space": "a container"}, {"space": ""}])
async def test_an_owner_out_of_sight_lives_by_its_lease(store, location, place):
    await store.claim("job", flow="f")
    edit_owner(location, started="-1", **place)  # dead, were it on this machine
    with pytest.raises(OwnershipError, match=r"lease runs out in \d+ s"):
        await store.claim("job")
    expire(location)
    assert (await store.claim("job")).epoch == 2


async def test_an_empty_append_renews_the_lease(store, location):
    lease = await store.claim("job", flow="f")
    expire(location)
    await store.append(lease, [])
    assert sql(location, "SELECT round(expires - updated) FROM loopwright_runs") == [(15,)]


async def test_a_claim_cancelled_at_any_moment_leaves_the_run_free(store):
    await store.release(await store.claim("job", flow="f"), "paused")
    cancelled = 0
    for step in range(40):
        with anyio.move_on_after(step / 20_000) as scope:
            lease = await store.claim("job")
        if scope.cancelled_caught:
            cancelled += 1
        else:
            await store.release(lease, "paused")
        assert (await store.run("job")).status == "paused"
    assert cancelled
