"""Forks, locks and flipped bits."""

import sqlite3
import sys
from contextlib import closing

import anyio
import pytest

from loopwright import SequentialFlow, StoreError
from loopwright.stores import SQLiteStore
from tests.support.stores import locked, pairs, process, sql

pytestmark = pytest.mark.anyio

FORKS = """
    import signal, threading, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    async def write(run_id, steps):
        lease = await store.claim(run_id, flow="f")
        for step in steps:
            await store.append(lease, [(f"{step}", "x" * 3000)])
        await store.release(lease, "finished")
    def inherited():
        files = [os.path.realpath(f"/dev/fd/{fd}") for fd in os.listdir("/dev/fd")]
        return any(file.startswith(os.path.realpath(sys.argv[1])) for file in files)
    await store.runs()
    stop, children = threading.Event(), []
    busy = [
        threading.Thread(target=asyncio.run, args=[write(f"parent {n}", iter(stop.is_set, True))])
        for n in range(4)
    ]
    for thread in busy:
        thread.start()
    for n in range(12):
        if (pid := os.fork()) == 0:
            signal.alarm(60)
            if inherited():
                os._exit(1)
            thread = threading.Thread(target=asyncio.run, args=[write(f"child {n}", range(3))])
            thread.start()
            thread.join()
            os._exit(0)
        children.append(pid)
    stop.set()
    for thread in busy:
        thread.join()
    print({os.waitpid(pid, 0)[1] for pid in children})
"""


def test_forking_beside_busy_threads_loses_no_write(location):
    with process(location, FORKS, [sys.executable]) as child:
        assert child.communicate(timeout=100)[0] == "{0}\n"
    assert sql(location, "SELECT status, count(*) FROM loopwright_runs GROUP BY 1") == [
        ("finished", 16)
    ]
    assert sql(location, "SELECT count(*) FROM loopwright_entries WHERE key = '2'") == [(12,)]


def test_a_first_stored_run_imports_nothing_that_a_fork_could_cut_short(location):
    body = """
        from loopwright import SequentialFlow
        flow, before = SequentialFlow([str, str.upper]), set(sys.modules)
        await flow.call(1, store=store, run_id="job", memory=store.memory("ann"))
        await store.runs()
        print(sorted(set(sys.modules) - before))
    """
    with process(location, body, [sys.executable]) as child:
        assert child.communicate(timeout=100)[0] == "[]\n"


async def test_a_cancelled_release_returns_under_a_lock_and_lands_after_it(store, location):
    lease = await store.claim("job", flow="f")
    with locked(location), anyio.move_on_after(0.01) as scope:
        await store.release(lease, "cancelled")
    await store.aclose()
    assert scope.cancelled_caught
    assert (await store.run("job")).status == "cancelled"


async def test_a_changed_body_or_row_is_damage(store, location):
    lease = await store.claim("job", flow="f")
    await store.append(lease, [("a", '{"amount":40}')])
    await store.post("job", "40")
    await store.write_log("ann", await store.read_log("ann"), ["40"], remove=[], generation="g")
    for change, read in [
        ("entries SET body = '{\"amount\":50}'", lambda: store.find("job", "a")),
        ("inbox SET body = '50'", lambda: store.read_inbox("job")),
        ("log SET body = '50'", lambda: store.read_log("ann")),
        ("runs SET owner = '[1'", lambda: store.claim("job")),
        ("runs SET status = 'runninf'", store.runs),
    ]:
        sql(location, f"UPDATE loopwright_{change}")
        with pytest.raises(StoreError, match="is damaged"):
            await read()


async def test_a_flipped_bit_in_an_entry_is_never_believed(tmp_path):
    path, flow = tmp_path / "runs.db", SequentialFlow([str.upper])
    async with SQLiteStore(path) as store:
        await flow.call("a secret", store=store, run_id="job")
        entries = await pairs(store, "job")
        await store.aclose()
        whole = path.read_bytes()
        for key, body in entries:
            start = whole.index(f"{key}{body}".encode()) + len(key)
            for at in range(start, start + len(body), 23):
                flipped = bytes([whole[at] ^ 1 << at % 8])
                path.write_bytes(whole[:at] + flipped + whole[at + 1 :])
                with pytest.raises(StoreError, match="is damaged") as caught:
                    await flow.resume("job", store=store)
                assert "secret" not in str(caught.value).lower()
                await store.aclose()


async def test_checkpoints_run_only_while_nobody_can_write(tmp_path, monkeypatch):
    path, connect, could_write = tmp_path / "runs.db", sqlite3.connect, []

    def watch(statement):
        if "wal_checkpoint" in statement:
            with closing(connect(path, timeout=0)) as other:
                try:
                    could_write.append(bool(other.execute("BEGIN IMMEDIATE")))
                except sqlite3.OperationalError:
                    could_write.append(False)

    def watched(*args, **options):
        (db := connect(*args, **options)).set_trace_callback(watch)
        return db

    monkeypatch.setattr(sqlite3, "connect", watched)
    async with SQLiteStore(path) as store:
        lease = await store.claim("job", flow="f")
        for n in range(20):
            await store.append(lease, [(f"{n}", "x" * 500_000)])
        assert path.with_name("runs.db-wal").stat().st_size < 3_000_000
    assert set(could_write) == {False}
