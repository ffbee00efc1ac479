"""The server, and what can go wrong with it."""

import os
import signal
import sys
import traceback

import anyio
import anyio.to_thread
import pytest

from loopwright import ConfigError, CycleFlow, StoreError
from loopwright.stores import PostgresStore, open_store, postgres
from tests.support.services import PgBouncer, Postgres, empty_database, free_port, sql
from tests.support.stores import locked, pairs, process, restore, together

pytestmark = [pytest.mark.anyio, pytest.mark.services]


@pytest.fixture
def location():
    return empty_database()


@pytest.fixture(scope="module")
def server():
    with Postgres() as server:
        yield server


def everything_shown(error):
    assert error.__cause__ is None and error.__context__ is None
    return "".join(traceback.format_exception_only(error))


async def test_writes_ride_out_a_crash_of_the_server(server, anyio_backend):
    async with PostgresStore(server.url, timeout=120) as store:
        lease = await store.claim(anyio_backend, flow="f")
        await store.append(lease, [("before", "1")])
        server.crash()
        async with anyio.create_task_group() as group:
            group.start_soon(store.append, lease, [("during", "2")])
            await anyio.wait_all_tasks_blocked()
            await anyio.to_thread.run_sync(server.start)
        assert await pairs(store, anyio_backend) == [("before", "1"), ("during", "2")]


async def test_a_server_that_stays_away_is_an_error_until_it_returns(server):
    async with PostgresStore(server.url, timeout=0.3) as store:
        before = await store.runs()
        server.stop()
        try:
            errors = await together(*(store.runs() for _ in range(50)))
        finally:
            server.start()
        assert all(isinstance(error, StoreError) for error in errors)
        assert "Check that the server is running" in str(errors[-1])
        assert await store.runs() == before


async def test_a_commit_whose_reply_is_lost_counts_once(store, monkeypatch):
    import psycopg

    execute, lose = psycopg.Connection.execute, []

    def lossy(self, query, *values):
        cursor = execute(self, query, *values)
        if lose and (query == b"COMMIT" or "WITH held" in str(query)):
            raise lose.pop()
        return cursor

    async def despite_loss(call):
        lose.append(psycopg.OperationalError("server closed the connection unexpectedly"))
        value = await call
        assert not lose
        return value

    monkeypatch.setattr(psycopg.Connection, "execute", lossy)
    lease = await despite_loss(store.claim("job", flow="f"))
    assert (lease.epoch, lease.before.status) == (1, "pending")
    await despite_loss(store.append(lease, [("a", "1")]))
    assert await pairs(store, "job") == [("a", "1")]
    assert await despite_loss(store.post("job", "hello")) == 1
    assert await store.read_inbox("job") == [(1, "hello")]
    seen = await store.read_log("bob")
    assert await despite_loss(store.write_log("bob", seen, ["a"], remove=[], generation="g"))
    await despite_loss(store.release(lease, "failed"))
    await despite_loss(store.delete("job"))


async def test_a_process_frozen_inside_a_transaction_cannot_hold_a_run(store, location):
    body = """
        import psycopg, signal
        execute = psycopg.Connection.execute
        def freeze(self, query, *values):
            if query == b"COMMIT":
                print("locked")
                signal.raise_signal(signal.SIGSTOP)
            return execute(self, query, *values)
        psycopg.Connection.execute = freeze
        await store.claim("job")
    """
    await store.release(await store.claim("job", flow="f"), "pending")
    with process(location, body) as frozen:
        assert frozen.stdout.readline() == "locked\n"
        assert (await store.claim("job")).epoch == 2


async def test_connections_are_limited(location):
    name = location[-12:]
    async with PostgresStore(f"{location}&application_name={name}", connections=2) as store:
        await together(*(store.claim(f"{n}", flow="f") for n in range(50)))
        count = f"SELECT count(*) FROM pg_stat_activity WHERE application_name = '{name}'"
        assert sql(location, count) == [(2,)]


async def test_no_write_is_lost_while_the_pools_connections_keep_being_cut(location):
    name = location[-12:]
    cut = (
        f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = '{name}'"
    )
    entries = [(f"{n}", "x") for n in range(20)]
    async with PostgresStore(f"{location}&application_name={name}", timeout=120) as store:

        async def write(run_id):
            lease = await store.claim(run_id, flow="f")
            for entry in entries:
                await store.append(lease, [entry])
                if entry[0] == run_id:
                    await anyio.to_thread.run_sync(sql, location, cut)
            await store.release(lease, "finished")
            return await pairs(store, run_id)

        await store.runs()
        assert await together(*(write(f"{n}") for n in range(20))) == [entries] * 20


async def test_a_read_only_database_can_be_read_but_not_written(store, location):
    await store.claim("job", flow="f")
    async with PostgresStore(f"{location}%20-cdefault_transaction_read_only%3Don") as replica:
        assert len(await replica.runs()) == 1
        with pytest.raises(StoreError, match="Connect to the primary"):
            await replica.abort("job")


async def test_someone_elses_table_is_left_alone(store, location):
    sql(location, "CREATE TABLE loopwright_entries (mine text)")
    with pytest.raises(StoreError, match="not loopwright's"):
        await store.runs()
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
    assert sql(location, tables) == [("loopwright_entries",)]


@pytest.mark.parametrize(
    "dsn",
    [
        "postgresql://tester:hunter2@127.0.0.1:{port}/postgres",
        "postgres://127.0.0.1:{port}/postgres?user=tester&password=hunter2",
        "host=127.0.0.1 port={port} user=tester password=hunter2",
    ],
)
async def test_a_wrong_password_or_port_is_explained_without_the_password(server, dsn):
    for port, cause in [(server.port, "authentication failed"), (free_port(), "refused")]:
        store = open_store(dsn.format(port=port))
        with pytest.raises(StoreError, match=f"127.0.0.1:{port}.*{cause}") as caught:
            await store.runs()
        assert "hunter2" not in repr(store) + everything_shown(caught.value)


@pytest.mark.parametrize(
    "dsn",
    [
        "postgresql://u:hunter2%zz@127.0.0.1/db",
        "postgresql://u:p@hunter2@127.0.0.1/db",
        "postgresql://u:12/hunter2@127.0.0.1/db",
        "postgresql://u:hunter2/db",
        "postgresql://u:12?hunter2=1@127.0.0.1/d@b",
        "password=my hunter2",
        None,
    ],
)
def test_a_malformed_connection_string_is_not_repeated(dsn):
    with pytest.raises(ConfigError, match="percent-encode") as caught:
        PostgresStore(dsn)
    assert "hunter2" not in everything_shown(caught.value)


async def test_runs_work_behind_pgbouncer_and_leave_its_sessions_as_they_were(server):
    sql(server.url, f"CREATE DATABASE {(name := f'pooled_{free_port()}')}")
    flow = CycleFlow([lambda number: number + 1], cycles=12)
    with PgBouncer(server) as pooler:
        url = pooler.url.removesuffix("postgres") + name
        async with open_store(f"{url}?pgbouncer=true&connection_limit=1") as store:
            results = await together(*(flow.call(0, store=store) for _ in range(8)))
            assert [getattr(result, "output", result) for result in results] == [12] * 8
            events = [event async for event in store.follow(results[0].run_id)]
            assert events[-1].result.output == 12
        left = (
            "SELECT current_setting('lock_timeout'), count(*), "
            "current_setting('idle_in_transaction_session_timeout') FROM pg_prepared_statements"
        )
        assert [sql(url, left) for _ in range(4)] == [[("0", 0, "0")]] * 4

        async with PostgresStore(url, timeout=0.3) as store:
            lease = await store.claim("job", flow="f")
            with locked(url), pytest.raises(StoreError, match="locked"):
                await store.append(lease, [("a", "1")])


async def test_a_schema_named_after_the_role_does_not_hide_the_store(server):
    sql(server.url, f"CREATE DATABASE {(name := f'roles_{free_port()}')}")
    url = server.url.removesuffix("postgres") + name
    restore("version2_chats", url)
    sql(url, "CREATE SCHEMA tester; CREATE SCHEMA other")
    async with PostgresStore(url) as store:
        assert len(await store.runs()) == 10
    assert sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'tester'") == []
    for setting in "schema=other", "options=-csearch_path%3Dother,public":
        async with PostgresStore(f"{url}?{setting}") as store:
            assert await store.runs() == []


def test_an_unknown_setting_is_named():
    assert open_store("postgresql+psycopg://u:p@127.0.0.1/db?supa=base-pooler.x&sslmode=require")
    with pytest.raises(ConfigError, match="the setting 'sslmod'"):
        PostgresStore("postgresql://u:hunter2@127.0.0.1/db?sslmod=require")


def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ConfigError, match=r"loopwright\[postgres\]"):
        PostgresStore("postgresql://127.0.0.1/db")


def test_a_connection_string_may_begin_with_any_setting():
    assert isinstance(open_store("sslmode=require host=127.0.0.1 dbname=runs"), PostgresStore)
    assert not isinstance(open_store("day=1/user=ann.db"), PostgresStore)


@pytest.mark.parametrize(("variable", "expected"), [(None, "5"), ("2", None)])
async def test_the_default_connect_timeout_yields_to_the_environment(
    location, monkeypatch, variable, expected
):
    import psycopg

    connect, given = psycopg.connect, []
    monkeypatch.setattr(psycopg, "connect", lambda **o: given.append(o) or connect(**o))
    if variable:
        monkeypatch.setenv("PGCONNECT_TIMEOUT", variable)
    async with PostgresStore(location) as store:
        await store.runs()
    assert given[0].get("connect_timeout") == expected


async def test_a_cancelled_call_leaves_a_server_that_hangs(location):
    name = location[-12:]
    async with PostgresStore(f"{location}&application_name={name}", connections=1) as store:
        await store.runs()
        [(pid,)] = sql(
            location, f"SELECT pid FROM pg_stat_activity WHERE application_name='{name}'"
        )
        os.kill(pid, signal.SIGSTOP)
        try:
            with anyio.move_on_after(0.2) as scope:
                await store.claim("job", flow="f")
        finally:
            os.kill(pid, signal.SIGCONT)
        assert scope.cancelled_caught
        assert await store.runs() == []


async def test_a_server_that_hangs_is_given_up_after_the_timeout(location, monkeypatch):
    monkeypatch.setattr(postgres, "_LEAST_PATIENCE", 0)
    name = location[-12:]
    dsn = f"{location}&application_name={name}"
    async with PostgresStore(dsn, connections=1, timeout=1) as store:
        await store.runs()
        [(pid,)] = sql(
            location, f"SELECT pid FROM pg_stat_activity WHERE application_name='{name}'"
        )
        os.kill(pid, signal.SIGSTOP)
        try:
            with anyio.fail_after(20), pytest.raises(StoreError, match="did not answer for 1 sec"):
                await store.runs()
            assert await store.runs() == []  # on a new connection
        finally:
            os.kill(pid, signal.SIGCONT)
