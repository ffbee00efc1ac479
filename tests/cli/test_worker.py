import asyncio
import json
import runpy
import secrets
import sys
from urllib.parse import urlsplit

import pytest

from loopwright import ReplayError, as_agent, read_result
from loopwright.stores import PostgresStore, SQLiteStore
from loopwright.temporal import Fleet
from tests.support.services import empty_database, setting


def test_a_missing_extra_is_named(command, monkeypatch):
    for name in ["temporalio", *(name for name in sys.modules if name.startswith("temporalio."))]:
        monkeypatch.setitem(sys.modules, name, None)
    code, _, err = command("worker", "app.py:shout", "--store", "runs.db", "--task-queue", "q")
    assert (code, err.count("\n"), "[temporal]" in err) == (2, 1, True)


@pytest.mark.services
def test_a_worker_serves_its_flows_until_it_is_told_to_stop(spawn, command, folder):
    url, address, queue = empty_database(), setting("TEMPORAL_ADDRESS"), secrets.token_hex(6)
    where = ["--store", url, "--temporal", address, "--task-queue", queue]
    worker = spawn("worker", "app.py:shout", "app.py:slow", *where, "--grace", "0.1")
    assert worker.stderr.readline() == f"Serving shout, slow on the task queue {queue}\n"

    async def use():
        async with PostgresStore(url) as store:
            fleet = Fleet(store=store, temporal=address, task_queue=queue)
            await fleet.start("slow", "hi", run_id="stuck")
            return await fleet.result(await fleet.start("shout", "hi"))

    assert asyncio.run(use()).output == "HI"
    assert "waiting\n" in worker.stderr
    worker.terminate()
    assert "Stopped\n" in worker.stderr
    (folder / "go").touch()
    assert worker.wait() == 0
    assert "shout  finished" in command("runs", "--store", url).out


@pytest.mark.services
def test_the_suggested_command_leaves_out_the_password(command):
    url = empty_database()
    if (password := urlsplit(url).password) is None:
        password = "hunter2"
        url += f"&password={password}"
    code, out, err = command("run", "app.py:approve", "it", "--store", url)
    assert (code, "loopwright resume" in err, password in out + err) == (3, True, False)


TUNED = """
from loopwright import CycleFlow, SequentialFlow, ask

def grow(text):
    return text + "!"

flow = SequentialFlow([ask, CycleFlow([grow], cycles=1, name="loop")], name="job")
"""


@pytest.fixture
def paused_with_set(command, folder, monkeypatch):
    """Start a run with --set, and return the id of the question that it pauses at."""
    monkeypatch.delenv("TEMPORAL_ADDRESS", raising=False)
    (folder / "tuned.py").write_text(TUNED, encoding="utf-8")
    where = ["--store", "runs.db", "--run-id", "r", "--json"]
    ended = command("run", "tuned.py:flow", "Go?", *where, "--set", "loop.cycles=3")
    return json.loads(ended.out)["questions"][0]["id"]


def test_without_temporal_it_supervises_with_each_runs_parameters(command, paused_with_set):
    asyncio.run(SQLiteStore("runs.db").answer("r", {paused_with_set: "yes"}))
    code, _, err = command("worker", "tuned.py:flow", "--store", "runs.db", "--once")
    assert (code, err) == (0, "Supervising job, without Temporal\nStopped\n")
    assert asyncio.run(read_result("r", store=SQLiteStore("runs.db"))).output == "yes!!!"


@pytest.mark.parametrize(
    ("more", "output"), [([], "yes!!!"), (["--set", "loop.cycles=2"], "yes!!")]
)
def test_resume_gives_a_run_its_parameters_again(command, paused_with_set, more, output):
    answer = ["--answer", paused_with_set, "yes"]
    ended = command("resume", "tuned.py:flow", "r", "--store", "runs.db", *answer, *more)
    assert ended.out == f"{output}\n"


def test_a_resume_in_code_without_the_parameters_is_refused(paused_with_set):
    flow, store = runpy.run_path("tuned.py")["flow"], SQLiteStore("runs.db")
    options = {"store": store, "answers": {paused_with_set: "yes"}}
    with pytest.raises(ReplayError, match=r"flow.replace\(\{'loop.cycles': 3\}\)"):
        asyncio.run(flow.resume("r", **options))
    assert asyncio.run(flow.replace({"loop.cycles": 3}).resume("r", **options)).output == "yes!!!"


FAILING = """
def page(url):
    raise ConnectionError(f"no answer from {url}") from TimeoutError("too slow")
"""


def test_a_worker_shows_a_failure_without_the_librarys_frames(spawn, folder, monkeypatch):
    monkeypatch.delenv("TEMPORAL_ADDRESS", raising=False)
    (folder / "failing.py").write_text(FAILING, encoding="utf-8")
    page = as_agent(runpy.run_path("failing.py")["page"])
    asyncio.run(page.submit("https://pager.test/?token=hunter2hunter2", store=SQLiteStore("db")))
    err = spawn("worker", "failing.py:page", "--store", "db", "--once").stderr.read()
    [frame] = [line for line in err.splitlines() if line.startswith("  File ")]
    assert frame.endswith('failing.py", line 3, in page')
    assert "TimeoutError: too slow" in err and "in step page" in err
    assert "no answer from" in err and "hunter2" not in err


def test_a_supervising_worker_hands_its_runs_on_when_it_is_stopped(spawn, folder, monkeypatch):
    monkeypatch.delenv("TEMPORAL_ADDRESS", raising=False)
    store = SQLiteStore("runs.db")
    asyncio.run(as_agent(str.upper, name="slow").submit("hi", store=store, run_id="r"))
    worker = spawn("worker", "app.py:slow", "--store", "runs.db", "--grace", "0.1")
    assert "waiting\n" in worker.stderr
    worker.terminate()
    assert "Stopped\n" in worker.stderr
    assert [info.run_id for info in asyncio.run(store.due_runs(["slow"], 10))] == ["r"]
    (folder / "go").touch()
    assert worker.wait() == 0
