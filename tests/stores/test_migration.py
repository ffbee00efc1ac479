"""Stores of every format open whole, however their first opening goes."""

import tempfile
from pathlib import Path

import pytest

from loopwright import Memory, Paused
from loopwright.stores import open_store
from tests.fixtures.chats import PICTURE, Desk
from tests.support.conversations import assert_valid
from tests.support.stores import process, restore, sql, together

pytestmark = pytest.mark.anyio

FORMATS = ["version1_chats", "version2_chats"]
STATUSES = {"die": "running", "wait": "paused", "fail": "failed", "abort": "aborted"}


def version(location):
    query = "SELECT version FROM loopwright_format" if "://" in location else "PRAGMA user_version"
    return sql(location, query)[0][0]


def journals(location):
    return sql(location, "SELECT run, position, key, body FROM loopwright_entries ORDER BY 1, 2")


async def assert_resumes(store):
    assert STATUSES.items() <= {run.run_id: run.status for run in await store.runs()}.items()
    desk = Desk()
    with pytest.raises(Paused) as pause:
        await desk.agent.resume("wait", store=store)
    for run_id in "wait", "fail", "die":
        answers = {pause.value.questions[0].id: True} if run_id == "wait" else None
        result = await desk.agent.resume(run_id, store=store, answers=answers)
        await (memory := store.memory(run_id)).load()
        assert (result.output, len(memory["desk"])) == ("Heard 7", 8)
        assert memory["desk"][0].images == (PICTURE,)
        assert_valid(memory["desk"])
    assert desk.ran == {}
    assert (await desk.agent.call("More", memory=store.memory("thanks"))).output == "Heard 5"


@pytest.mark.parametrize("fixture", [*FORMATS, "version3"])
@pytest.mark.either_loop
async def test_paused_failed_and_killed_runs_resume(store, location, fixture):
    restore(fixture, location)
    await assert_resumes(store)
    assert version(location) == 3


async def test_a_record_of_format_2_keeps_its_transcript_tags_and_messages(store, location):
    restore("version2_chats", location)
    entries = await store.memory("abort").transcript()
    assert [(e.run_id, e.message.text) for e in entries][1:] == [
        ("hello abort", "Heard 1"),
        ("abort", "wait"),
        ("abort", ""),
        ("abort", "refunded"),
    ]
    assert [run.run_id for run in await store.runs(tags={"user": "abort"})] == ["abort"]
    assert await store.read_inbox("abort") == [(1, '{"value":"Hurry"}')]


async def test_a_saved_memory_with_entries_continues():
    saved = Path(__file__).parents[1] / "fixtures" / "memory1_entries.json"
    memory = Memory.from_json(saved.read_bytes())
    assert [e.run_id for e in await memory.transcript()] == ["hello thanks"] * 2 + ["thanks"] * 2
    assert (await Desk().agent.call("More", memory=memory)).output == "Heard 5"


async def test_an_old_run_takes_tags_and_messages(store, location):
    restore("version1_chats", location)
    await store.send("wait", "Hurry")
    await store.tag(await store.claim("wait"), {"user": "ann"})
    assert [run.run_id for run in await store.runs(tags={"user": "ann"})] == ["wait"]
    assert len(await store.read_inbox("wait")) == 1


async def test_simultaneous_first_openings_migrate_once(store, location):
    restore("version1_chats", location)
    body = "print('ready'); input(); print(len(await store.runs()))"
    with process(location, body) as first, process(location, body) as second:
        assert first.stdout.readline() == second.stdout.readline() == "ready\n"
        for child in first, second:
            print(file=child.stdin, flush=True)
        stores = [open_store(location) for _ in range(4)]
        assert [len(runs) for runs in await together(*(s.runs() for s in stores))] == [10] * 4
        assert first.stdout.read() == second.stdout.read() == "10\n"
    for each in stores:
        await each.aclose()
    await assert_resumes(store)


# Each forked child is killed one statement later than the last, until one gets through. Postgres
# is sent its migration as one query, so the child sends it piece by piece, in one transaction.
KILLS = """
    import itertools, signal, sqlite3, threading, warnings
    from tests.support.stores import sql
    warnings.simplefilter("ignore", DeprecationWarning)
    def count(_):
        if next(statements) == last:
            os.kill(os.getpid(), signal.SIGKILL)
    if postgres := "://" in sys.argv[1]:
        import psycopg
        def execute(self, query, *values, real=psycopg.Connection.execute):
            count(query)
            if b"ALTER" not in query:
                return real(self, query, *values)
            with self.transaction():
                for piece in query.split(b";"):
                    count(real(self, piece))
    else:
        def connect(*args, real=sqlite3.connect, **options):
            (db := real(*args, **options)).set_trace_callback(count)
            return db
    for last in itertools.count():
        if (pid := os.fork()) == 0:
            statements = itertools.count()
            if postgres:
                psycopg.Connection.execute = execute
            else:
                sqlite3.connect = connect
            thread = threading.Thread(target=asyncio.run, args=[store.runs()])
            thread.start()
            thread.join()
            os._exit(0)
        if os.waitpid(pid, 0)[1] == 0:
            return print(last)
"""


@pytest.mark.parametrize("fixture", FORMATS)
@pytest.mark.either_loop
async def test_a_kill_while_old_runs_are_indexed_loses_nothing(store, location, fixture):
    restore(fixture, location)
    await store.runs()
    before = journals(location)
    body = """
        import signal
        from loopwright.stores import backfill
        def spent_by(*arguments, real=backfill.spent_by, calls=[]):
            calls.append(arguments)
            if len(calls) == 6:  # in the second batch, whose first runs are already written
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments)
        backfill._BATCH, backfill.spent_by = 3, spent_by
        await store.questions()
    """
    with process(location, body) as child:
        assert child.wait(100) == -9
    assert sql(location, "SELECT count(*) FROM loopwright_runs WHERE indexed = 0") == [(7,)]
    assert [each.run_id for each in await store.questions()] == ["wait"]
    assert journals(location) == before
    await assert_resumes(store)
    await store.erase("abort")
    left = {run.run_id for run in await store.runs()}
    assert (len(left), left & {"abort", "hello abort"}) == (8, set())


@pytest.mark.parametrize("fixture", FORMATS)
@pytest.mark.either_loop
async def test_a_kill_at_any_statement_loses_nothing(store, location, fixture):
    restore(fixture, location)
    before = journals(location)
    with process(location, KILLS) as child:
        assert int(child.communicate(timeout=100)[0]) > 12
    assert (version(location), journals(location)) == (3, before)
    await assert_resumes(store)


async def test_the_statements_of_earlier_releases_fail_after_a_migration(store, location):
    restore("version1_chats", location)
    await store.runs()
    for column, table in ("epoch", "runs"), ("claims", "runs"), ("body", "memories"):
        with pytest.raises(Exception, match=r"no such column|does not exist"):
            sql(location, f"SELECT {column} FROM loopwright_{table}")


def test_an_old_file_that_is_read_only_can_be_read():
    body = """
        with open_store(sys.argv[1] + "2") as other:  # load modules while they can be read
            await other.claim("job", flow="f")
        if os.geteuid() == 0:  # root may write to anything
            os.setuid(65534)
        print(len(await store.runs()), len(await store.read("wait")) > 0)
        try:
            await store.claim("wait")
        except StoreError as error:
            print(error)
    """
    with tempfile.TemporaryDirectory() as folder:
        restore("version1_chats", path := Path(folder, "runs.db"))
        path.chmod(0o444)
        path.parent.chmod(0o777)
        with process(path, body) as child:
            assert child.communicate()[0].startswith(f"10 True\nThe store {path} is read-only")
        assert version(str(path)) == 1
