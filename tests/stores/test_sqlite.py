"""The file, and what can go wrong with it."""

import math
import os
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import anyio
import pytest

from loopwright import (
    ConfigError,
    CycleFlow,
    Guard,
    Message,
    Paused,
    SequentialFlow,
    StoreError,
    as_agent,
    ask,
    current_cycle,
)
from loopwright.stores import SQLiteStore, sqlite
from tests.support.one_loop import one_loop
from tests.support.stores import locked, pairs, process, sql

pytestmark = pytest.mark.anyio


@pytest.fixture
def location(tmp_path):
    return tmp_path / "odd ?#% é name.db"


@pytest.fixture
def connections(monkeypatch):
    """The driver's connections, which a test may then configure from its own thread."""
    made, connect = [], sqlite3.connect

    def remember(*args, **options):
        made.append(connect(*args, **options, check_same_thread=False))
        return made[-1]

    monkeypatch.setattr(sqlite3, "connect", remember)
    return made


async def test_the_file_and_its_companions_are_private(store, location):
    mask = os.umask(0)
    try:
        await store.claim("job", flow="f")
    finally:
        os.umask(mask)
    modes = {path.name: path.stat().st_mode & 0o777 for path in location.parent.iterdir()}
    assert modes == {location.name + ending: 0o600 for ending in ["", "-wal", "-shm"]}


async def test_writes_are_synced_and_simultaneous_ones_share_a_commit(store, location, connections):
    lease, statements = await store.claim("job", flow="f"), []
    assert connections[0].execute("PRAGMA synchronous").fetchall() == [(2,)]
    connections[0].set_trace_callback(statements.append)
    async with anyio.create_task_group() as group:
        with locked(location):  # so that all of them are waiting at once
            for n in range(200):
                group.start_soon(store.append, lease, [(f"{n}", "x")])
            await anyio.wait_all_tasks_blocked()
    assert len(await pairs(store, "job")) == 200
    assert statements.count("COMMIT") <= 2


async def test_a_thousand_steps_take_under_six_megabytes(store, location):
    lease = await store.claim("job", flow="f")
    for n in range(1000):
        await store.append(lease, [(f"cycle/{n}", "x" * 1200)])
    assert sum(path.stat().st_size for path in location.parent.iterdir()) < 6_000_000


async def test_a_deleted_run_leaves_no_text_in_the_file(store, location):
    lease = await store.claim("job", flow="f")
    await store.append(lease, [("a", "a secret " * 2000)])
    await store.release(lease, "finished")
    await store.delete("job")
    await store.aclose()
    assert list(location.parent.iterdir()) == [location]
    assert b"a secret" not in location.read_bytes()


async def test_every_write_that_returned_survives_a_kill(store, location):
    body = """
        lease = await store.claim("job", flow="f")
        for n in range(10**9):
            await store.append(lease, [(f"{n}a", "x" * 900), (f"{n}b", "y")])
            print(n)
    """
    with process(location, body) as child:
        seen = [child.stdout.readline() for _ in range(50)]
        child.kill()
        seen += child.stdout.readlines()
    assert len(await pairs(store, "job")) in (2 * len(seen), 2 * len(seen) + 2)


async def test_a_full_disk_fails_only_the_write_that_does_not_fit(store, connections):
    lease = await store.claim("job", flow="f")
    connections[0].execute("PRAGMA max_page_count = 20")
    with pytest.raises(StoreError, match="disk is full"):
        await store.append(lease, [("small", "x"), ("large", "x" * 200_000)])
    assert await pairs(store, "job") == []
    await store.append(lease, [("large", "x" * 200_000)])  # on a new connection, with no cap


async def test_a_disk_that_refuses_a_write_loses_nothing(store, location):
    body = """
        import resource
        lease = await store.claim("job", flow="f")
        await store.append(lease, [("before", "1")])
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))
        entries = [("a", "1"), ("b", "1"), ("large", "x" * 400_000), ("c", "1")]
        writes = [store.append(lease, [entry]) for entry in entries]
        print(*await asyncio.gather(*writes, return_exceptions=True))
    """
    with process(location, body) as child:
        output = child.communicate()[0]
    assert output.startswith("False False The store") and output.endswith("False\n")
    assert "Check the disk, its free space" in output
    assert [key for key, _ in await pairs(store, "job")] == ["before", "a", "b", "c"]


async def test_a_read_only_file_can_be_read_but_not_written():
    body = """
        with open_store(sys.argv[1] + "2") as other:  # load modules while they can be read
            await other.claim("job", flow="f")
        if os.geteuid() == 0:  # root may write to anything
            os.setuid(65534)
        print(len(await store.runs()))
        try:
            await store.claim("new", flow="f")
        except StoreError as error:
            print(error)
    """
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.db")
        async with SQLiteStore(path) as store:
            await store.claim("job", flow="f")
        path.chmod(0o444)
        path.parent.chmod(0o777)
        with process(path, body) as child:
            assert child.communicate()[0].startswith(f"1\nThe store {path} is read-only")


async def test_a_damaged_file_is_reported_and_left_alone(store, location):
    await store.append(await store.claim("job", flow="f"), [("a", "1")])
    await store.aclose()
    whole = location.read_bytes()
    for damaged in whole[:4096] + b"\xff" * (len(whole) - 4096), whole[:6000]:
        location.write_bytes(damaged)
        with pytest.raises(StoreError, match="is damaged"):
            await store.claim("job", force=True)
        assert location.read_bytes() == damaged


@pytest.mark.parametrize("content", [b"x", b"notes\n" * 500, "another program's database"])
async def test_a_file_that_is_not_a_store_is_left_alone(store, location, content):
    if isinstance(content, bytes):
        location.write_bytes(content)
    else:
        sql(location, "CREATE TABLE customers (name)")
    before = location.read_bytes()
    with pytest.raises(StoreError, match="is not a loopwright store"):
        await store.claim("job", flow="f")
    assert location.read_bytes() == before
    assert list(location.parent.iterdir()) == [location]


async def test_a_folder_or_a_missing_folder_is_explained(tmp_path):
    with pytest.raises(StoreError, match="must be a file"):
        await SQLiteStore(tmp_path).runs()
    with pytest.raises(StoreError, match="folder must exist"):
        await SQLiteStore(tmp_path / "missing" / "runs.db").runs()


async def test_a_backup_is_a_store(store, location, tmp_path):
    await store.append(await store.claim("job", flow="f"), [("a", "1")])
    sql(location, f"VACUUM INTO '{tmp_path}/backup.db'")
    async with SQLiteStore(tmp_path / "backup.db", create=False) as backup:
        assert await pairs(backup, "job") == [("a", "1")]
    assert sql(tmp_path / "backup.db", "PRAGMA journal_mode") == [("wal",)]


def test_a_relative_path_does_not_follow_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with SQLiteStore("runs.db") as store:
        (tmp_path / "elsewhere").mkdir()
        monkeypatch.chdir("elsewhere")
        anyio.run(store.runs)
    assert (tmp_path / "runs.db").exists()


@pytest.mark.parametrize("path", ["", ":memory:", None, "postgresql://u:hunter2@h/db"])
def test_what_is_not_a_path_is_refused(path):
    with pytest.raises(ConfigError, match="path") as caught:
        SQLiteStore(path)
    assert "hunter2" not in str(caught.value)


async def test_appends_share_a_renewal_only_while_it_is_fresh(location):
    async with SQLiteStore(location, lease=100_000) as store:
        lease = await store.claim("job", flow="f")
        [(claimed,)] = sql(location, "SELECT expires FROM loopwright_runs")
        await store.append(lease, [("a", "{}")])
        assert sql(location, "SELECT expires FROM loopwright_runs") == [(claimed,)]
        sql(location, "UPDATE loopwright_runs SET expires = expires - 5000")
        await store.append(lease, [("b", "{}")])
        assert sql(location, "SELECT expires FROM loopwright_runs")[0][0] >= claimed


CARD = "4111111111111111"


def fetch(_):
    return f"card {CARD}"


async def confirm(_):
    return await ask("Send it?")


def guard():
    return Guard(as_agent(str.upper), input=[lambda text: text.replace(CARD, "[card]")])


async def own_code(_):
    return (await guard().call((await as_agent(fetch).call(None)).output)).output


async def own_code_that_waits(_):
    return await confirm(await own_code(None))


def has_card(location):
    return CARD.encode() in Path(f"{location}-wal").read_bytes()


@one_loop
@pytest.mark.parametrize(
    "flow",
    [
        SequentialFlow([fetch, guard(), confirm]),
        CycleFlow([own_code, lambda text: current_cycle().number == 1 or 1 / 0], cycles=math.inf),
        as_agent(own_code),
        as_agent(own_code_that_waits),
    ],
    ids=["steps", "cycles", "run", "abort"],
)
async def test_emptied_text_leaves_the_log_that_another_process_keeps(flow, store, location):
    await store.runs()
    with closing(sqlite3.connect(location)) as worker:
        worker.execute("SELECT * FROM loopwright_runs").fetchall()
        with suppress(Paused, ZeroDivisionError):
            await flow.call(None, store=store, run_id="r")
        if flow.name == "own_code_that_waits":
            await store.aclose()  # so that no earlier write has a truncation pending
            await store.abort("r")
        await store.aclose()
        assert Path(f"{location}-wal").stat().st_size < 10_000


@one_loop
@pytest.mark.parametrize("kept_in", ["a run", "a memory"])
async def test_what_is_erased_leaves_that_log_too(kept_in, store, location):
    await store.runs()
    with closing(sqlite3.connect(location)) as worker:
        worker.execute("SELECT * FROM loopwright_runs").fetchall()
        if kept_in == "a run":
            await as_agent(len).call(CARD, store=store, run_id="r", tags={"user": "ann"})
            await store.erase(tags={"user": "ann"})
        else:
            memory = store.memory("ann")
            await memory.extend("chat", [Message("user", CARD)])
            memory.clear()
            await memory.save()
        await store.aclose()
        assert Path(f"{location}-wal").stat().st_size < 10_000


@one_loop
async def test_a_reader_delays_the_truncation_of_the_log_but_no_run(store, location, monkeypatch):
    monkeypatch.setattr(sqlite, "_TRUNCATION_DELAY", 0.01)
    await store.runs()
    with closing(sqlite3.connect(location)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM loopwright_runs").fetchall()
        await as_agent(own_code).call(None, store=store, run_id="r")
        await anyio.sleep(0.05)  # for some tries that fail
        assert has_card(location)
        reader.rollback()
        with anyio.fail_after(20):
            while has_card(location):
                await store.runs()  # as a worker does, so that the store stays open
        assert CARD.encode() not in location.read_bytes()
        assert reader.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
