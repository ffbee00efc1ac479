"""A stored run puts the files right when it goes on, and overwrites nobody's work."""

import os
import shutil
import subprocess

import anyio
import pytest

from loopwright import (
    ConfigError,
    CycleFlow,
    LLMAgent,
    Paused,
    SequentialFlow,
    Workspace,
    WorkspaceError,
    as_agent,
    ask,
    ask_first,
    current_cycle,
    read_result,
)
from loopwright.core.journal import loop_checkpoints
from loopwright.core.workspace.snapshots import SnapshotStore
from loopwright.stores import SQLiteStore
from loopwright.testing import ScriptedModel, tool_call
from loopwright.workspace import file_tools, passes, shell_tool
from tests.support.folders import four_tests, here, make, texts, writes
from tests.support.fork_server import PYTHON

pytestmark = pytest.mark.anyio

START = {"code": "0", "old/file": "mine"}
END = {"code": "3", "log": "12"}


@pytest.fixture
def repo(tmp_path):
    return make(tmp_path / "repo", START)


@pytest.fixture
async def store(empty_store_file):
    async with SQLiteStore(empty_store_file) as store:
        yield store


def build(ran):
    def write(message):
        ran.append(number := current_cycle().number)
        shutil.rmtree(here() / "old", ignore_errors=True)
        make(here(), {"code": "231"[number - 1]})
        with (here() / "log").open("a") as log:
            log.write(str(number))

    async def check(message):
        if current_cycle().number == 2:
            await ask("Go on?")

    return CycleFlow([write, check], observer=four_tests, cycles=3, returns="best")


async def pause(flow, **options):
    with pytest.raises(Paused) as paused:
        await flow.call("fix", run_id="job", **options)
    return {question.id: "yes" for question in paused.value.questions}


@pytest.mark.parametrize("where", ["in place", "snapshots cleared", "in a fresh checkout"])
@pytest.mark.either_loop
async def test_a_resume_gives_the_same_files(tmp_path, repo, store, monkeypatch, where):
    ran = []
    answers = await pause(build(ran), store=store, workspace=repo)
    assert texts(repo) == {"code": "2", "log": "1"}  # the last whole draft
    if where != "in place":
        monkeypatch.setenv("LOOPWRIGHT_SNAPSHOTS", str(tmp_path / "another machine"))
    if where == "in a fresh checkout":
        repo = make(tmp_path / "elsewhere", START)
    result = await build(ran).resume("job", store=store, workspace=repo, answers=answers)
    assert (texts(repo), ran) == (END, [1, 2, 3])
    stored = await read_result("job", store=store)
    assert stored.changes == result.changes
    assert [each.changes for each in stored.history] == [each.changes for each in result.history]
    replayed = await build(ran).resume("job", store=store, workspace=repo)
    assert (replayed.changes, texts(repo), ran) == (result.changes, END, [1, 2, 3])


async def test_files_that_were_changed_during_a_pause_are_named_and_kept(repo, store):
    answers = await pause(build([]), store=store, workspace=repo)
    make(repo, {"code": "a person's", "notes": "too"})
    with pytest.raises(WorkspaceError, match="Someone has changed 'code', 'notes' in"):
        await build([]).resume("job", store=store, workspace=repo, answers=answers)
    assert texts(repo) == {"code": "a person's", "notes": "too", "log": "1"}
    assert (await store.run("job")).status == "paused"
    make(repo, {"code": "2"})
    (repo / "notes").unlink()
    await build([]).resume("job", store=store, workspace=repo, answers=answers)
    assert texts(repo) == END


async def test_what_a_person_wrote_during_an_approval_outlives_a_resume(repo, store):
    def human(question):
        make(repo, {"notes": "mine"})
        return True

    def build(then):
        model = ScriptedModel([tool_call("write_file", path="code", content="1"), "done"])
        agent = LLMAgent(model=model, tools=file_tools(), permissions=[ask_first("write_file")])
        return SequentialFlow([agent, writes({}, then=then)])

    with pytest.raises(OSError):
        await build(OSError()).call("fix", store=store, run_id="job", workspace=repo, human=human)
    result = await build(None).resume("job", store=store, workspace=repo)
    assert texts(repo) == START | {"code": "1", "notes": "mine"}
    assert result.changes.files == ("code",)


async def test_a_finished_run_gives_its_result_and_leaves_later_work_alone(repo, store):
    options = {"store": store, "run_id": "job", "workspace": repo}
    first = await writes({"code": "1"}).call("fix", **options)
    make(repo, {"code": "later"})
    again = await writes({"code": "1"}).call("fix", **options)
    assert (again.changes, texts(repo)["code"]) == (first.changes, "later")


async def test_a_resume_needs_the_workspace(repo, store):
    answers = await pause(build([]), store=store, workspace=repo)
    with pytest.raises(ConfigError, match=f"Resume it with workspace='{repo}'"):
        await build([]).resume("job", store=store, answers=answers)


async def test_the_tools_of_one_reply_replay_in_their_order(repo, store):
    def put(text: str):
        make(here(), {"code": text})

    calls = [tool_call("put", text=text) for text in "12134"]
    calls += [tool_call("write_file", path="new", content="5")]
    replies = [calls, tool_call("shell", command="cat code new > both"), "done"]
    agent = LLMAgent(model=ScriptedModel(replies), tools=[put, *file_tools(), shell_tool()])
    answers = await pause(agent, store=store, workspace=repo)
    await agent.resume("job", store=store, workspace=repo, answers=dict.fromkeys(answers, True))
    assert texts(repo)["both"] == "45"


async def test_a_step_that_runs_again_round_its_children_writes_once(repo, store):
    async def outer(message):
        with (here() / "code").open("a") as code:
            code.write("+")
        await writes({"inner": "1"}).call("")
        assert (here() / "inner").exists()
        await ask("Go on?")

    answers = await pause(as_agent(outer), store=store, workspace=repo)
    await as_agent(outer).resume("job", store=store, workspace=repo, answers=answers)
    assert texts(repo) == START | {"code": "0+", "inner": "1"}


async def test_steps_may_each_open_the_folder_themselves(repo, store):
    async def twice(message):
        await writes({"code": "1"}).call("first", workspace=repo)
        await writes({"code": "2"}).call("second", workspace=repo)
        await SequentialFlow([writes({"code": "3"})]).call("third", workspace=repo)
        await writes({"code": "4"}).call("fourth", workspace=repo)
        await ask("Go on?")

    answers = await pause(as_agent(twice), store=store)
    await as_agent(twice).resume("job", store=store, answers=answers)
    assert texts(repo)["code"] == "4"


async def test_a_resume_keeps_the_protection_that_the_run_began_with(repo, store):
    workspace = Workspace(repo, protect=["old"], copy=True)
    flow = SequentialFlow([as_agent(lambda _: ask("Go on?"), name="ask"), writes({"old/file": ""})])
    answers = await pause(flow, store=store, workspace=workspace)
    result = await flow.resume("job", store=store, workspace=repo, answers=answers)
    assert (result.completed, texts(repo)) == (False, START)


async def test_a_fork_goes_on_from_the_files_of_its_point(repo, store):
    options = {"store": store, "workspace": repo, "human": lambda _: "yes"}
    await build([]).call("fix", run_id="job", **options)
    ran = []
    await build(ran).fork("job", before="cycle 2", **options)
    assert (texts(repo), ran) == (END, [2, 3])


async def test_a_checkpoint_carries_the_files_of_the_cycles_that_it_skips(
    tmp_path, repo, store, monkeypatch
):
    monkeypatch.setattr(loop_checkpoints, "CALLS", 1)
    monkeypatch.setattr(loop_checkpoints, "ROUNDS", 3)
    replayed = []

    async def write(message):
        number = current_cycle().number
        make(here(), {"code": "3" if number == 2 else "1", f"by {number}": ""})

    async def check(message):
        await as_agent(str).call("")  # so that a replay comes through here
        replayed.append(current_cycle().number)
        if current_cycle().number == 5:
            await ask("Go on?")

    flow = CycleFlow([write, check], observer=four_tests, cycles=5, returns="best")
    answers = await pause(flow, store=store, workspace=repo)
    replayed.clear()
    monkeypatch.setenv("LOOPWRIGHT_SNAPSHOTS", str(tmp_path / "another machine"))
    fresh = make(tmp_path / "elsewhere", START)
    await flow.resume("job", store=store, workspace=fresh, answers=answers)
    assert replayed == [4, 5]
    assert texts(fresh) == START | {"code": "3", "by 1": "", "by 2": ""}


KILLED = """
import asyncio, sys
from loopwright.stores import SQLiteStore
from loopwright.workspace import passes

async def main():
    async with SQLiteStore("runs.db") as store:
        await passes(sys.argv[1]).call("", store=store, run_id="job", workspace="repo")

asyncio.run(main())
"""


async def test_after_a_kill_the_command_has_ended_and_only_later_edits_are_a_persons(
    tmp_path, repo, store, monkeypatch
):
    os.mkfifo(tmp_path / "pipe")
    command = "exec 4>../pipe; touch half; echo >&4; sleep 60"
    with subprocess.Popen([*PYTHON, "-c", KILLED, command], cwd=tmp_path) as process:
        try:
            with (tmp_path / "pipe").open() as pipe:
                pipe.readline()
                process.kill()
                assert pipe.read() == ""  # which would take a minute if the command went on
        finally:
            process.kill()
    with monkeypatch.context() as patch:
        patch.setattr("loopwright.core.workspace.kills._AFTER_LAST_BEAT", 0)
        os.utime(SnapshotStore(repo).kill_note, (0, (repo / "half").stat().st_ctime + 0.001))
        await anyio.sleep(0.02)  # for the disk's clock to move on
        make(repo, {"notes": "mine"})
        with pytest.raises(WorkspaceError, match="Someone has changed 'notes' in"):
            await passes("true").resume("job", store=store, workspace=repo)
    (repo / "notes").unlink()
    await passes("true").resume("job", store=store, workspace=repo)
    assert texts(repo) == START
