"""After a kill, whatever ends the run leaves in the folder the draft that it reports."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from loopwright import (
    BestOf,
    CycleFlow,
    Fallback,
    LLMAgent,
    SequentialFlow,
    as_agent,
    current_call,
    current_cycle,
    read_result,
    supervise,
)
from loopwright.core.agents import supervisor
from loopwright.core.journal.record import record_of
from loopwright.core.kernel.call import CURRENT
from loopwright.core.workspace import kills
from loopwright.core.workspace.recovery import Recovery
from loopwright.core.workspace.snapshots import SnapshotStore
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from loopwright.workspace import file_tools
from tests.support.folders import four_tests, here, make, texts, writes
from tests.support.fork_server import PYTHON

pytestmark = pytest.mark.anyio

START = {"code": "0", "text": "mine"}
BEST = START | {"code": "3", "by 1": ""}
KILLED = """
import sys
from loopwright.stores import SQLiteStore
from tests.workspace.test_kills import build

repo, when, store = sys.argv[1:]
options = {"store": SQLiteStore(store), "run_id": "job"} if store else {}
build(repo, when).call_sync("fix", workspace=repo, **options)
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"  # each test starts a process, and the property test covers trio


@pytest.fixture
def repo(tmp_path):
    return make(tmp_path / "repo", START)


@pytest.fixture
async def store(tmp_path):
    async with SQLiteStore(tmp_path / "runs.db") as store:
        yield store


def build(repo, when=None):
    """Return a loop that is killed in its third cycle, when its first is the best."""

    def meet(moment):
        if moment == when and current_cycle().number == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    def write(message):
        number = current_cycle().number
        make(here(), {"code": "312"[number - 1], f"by {number}": ""})
        meet("in a step")
        return f"wrote {number}"

    def think(request):
        if when == "in a request":
            make(Path(repo), {"text": f"edited in cycle {current_cycle().number}"})
        meet("in a request")
        return "ok"

    async def die(message: str):
        if current_call().path.endswith(when):
            await record_of(CURRENT.get()).journal.writer.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        return f"{message}, and more"

    def write_and_die(message):
        make(here(), {"by 2": ""})
        os.kill(os.getpid(), signal.SIGKILL)

    if when == "after a rollback":
        return Fallback([writes({"whose": ""}, then=OSError()), write_and_die])
    if when == "cycle 3/die":
        return CycleFlow([write, die], cycles=3)
    if when == "candidate 2/sequence/die":
        candidate = SequentialFlow([writes({"code": "4"}, "rival"), die])
        contest = BestOf(candidate, 2, judge=four_tests, concurrency=1)
        return SequentialFlow([writes({"by 2": ""}, "first"), contest])
    if when == "turn 2/die":
        model = ScriptedModel(
            [tool_call("write_file", path="code", content="1"), tool_call("die", message="")]
        )
        agent = LLMAgent(model=model, tools=[*file_tools(), die])
        return SequentialFlow([writes({"by 2": ""}, "first"), agent])
    steps = [LLMAgent(model=ScriptedModel(think)), write]
    return CycleFlow(steps, observer=four_tests, cycles=3, returns="best")


def kill(repo, when, store=None):
    arguments = [repo, when, "" if store is None else store.path]
    ran = subprocess.run([*PYTHON, "-c", KILLED, *arguments], cwd=Path(__file__).parents[2])
    assert ran.returncode == -signal.SIGKILL
    assert "by 2" in texts(repo)


@pytest.mark.parametrize("ender", ["an abort", "a supervisor"])
async def test_a_killed_run_that_is_given_up_leaves_its_best_draft(
    tmp_path, repo, store, monkeypatch, caplog, ender
):
    kill(repo, "in a step", store)
    if ender == "an abort":
        await store.abort("job")
    else:
        monkeypatch.setattr(supervisor, "MOST_SETBACKS", 1)
        await supervise([build(repo)], store=store, once=True)
    result = await read_result("job", store=store)
    assert (texts(repo), result.output) == (BEST, "wrote 1")
    assert result.changes.files == ("by 1", "code")
    assert "changes to 'by 2', 'by 3', 'code' were taken back" in caplog.text
    *_, (snapshot, paths) = result.changes.displaced.items()  # after what the judge wrote
    Recovery(repo).export(snapshot, tmp_path / "lost")
    assert (paths, texts(tmp_path / "lost")["code"]) == (("by 2", "by 3", "code"), "2")


async def test_an_aborted_run_names_what_it_displaced_before_its_kill_and_what_others_did(
    repo, store
):
    kill(repo, "after a rollback", store)
    await writes({}).call("", workspace=repo)  # which cleans up
    await store.abort("job")
    result = await read_result("job", store=store)
    assert list(result.changes.displaced.values()) == [("whose",), ("by 2",)]


@pytest.mark.parametrize(
    ("when", "output", "files"),
    [
        ("cycle 3/die", "wrote 2, and more", {"code": "1", "by 1": "", "by 2": ""}),
        ("candidate 2/sequence/die", "first", {"by 2": ""}),
        ("turn 2/die", "first", {"by 2": "", "code": "1"}),
    ],
)
async def test_a_killed_runs_output_goes_with_its_files(repo, store, when, output, files):
    kill(repo, when, store)
    await store.abort("job")
    result = await read_result("job", store=store)
    assert (result.output, texts(repo)) == (output, START | files)


async def test_the_next_call_cleans_up_and_keeps_what_a_person_has_done_since(repo, monkeypatch):
    kill(repo, "in a step")
    monkeypatch.setattr(kills, "_AFTER_LAST_BEAT", 0)
    note = SnapshotStore(repo).kill_note
    os.utime(note, (0, (repo / "by 3").stat().st_ctime + 0.001))
    make(repo, {"text": "later"})
    result = await as_agent(lambda _: texts(here())).call("", workspace=repo)
    assert result.output == texts(repo) == BEST | {"text": "later"}
    assert list(result.changes.displaced.values()) == [("by 2", "by 3", "code")]


async def test_the_note_of_a_kill_under_a_later_release_leaves_the_folder_as_it_is(repo):
    kill(repo, "in a step")
    found = texts(repo)
    SnapshotStore(repo).kill_note.write_text('{"version": 99}')
    assert (await as_agent(lambda _: texts(here())).call("", workspace=repo)).output == found


async def test_a_killed_run_whose_edits_all_lost_to_the_start_reports_none(repo, store):
    make(repo, {"code": "5"})
    kill(repo, "in a step", store)
    await store.abort("job")
    result = await read_result("job", store=store)
    assert (texts(repo), result.output, result.changes.files) == (START | {"code": "5"}, None, ())


@pytest.mark.parametrize("ender", ["an abort", "a resume"])
async def test_what_a_person_wrote_just_before_a_kill_stays(repo, store, ender):
    kill(repo, "in a request", store)
    if ender == "an abort":
        await store.abort("job")
    else:
        await build(repo).resume("job", store=store, workspace=repo)
    assert texts(repo) == BEST | {"text": "edited in cycle 3"}
