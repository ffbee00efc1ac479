"""After a kill, whatever ends the run leaves in the folder the draft that it reports."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from loopwright import (
    CycleFlow,
    as_agent,
    read_result,
    supervise,
)
from loopwright.core.agents import supervisor
from loopwright.core.workspace import kills
from loopwright.core.workspace.recovery import Recovery
from loopwright.core.workspace.snapshots import SnapshotStore
from loopwright.stores import SQLiteStore
from loopwright.workspace import passes
from tests.support.folders import here, make, texts, writes
from tests.support.fork_server import PYTHON
from tests.support.killed_loops import build

pytestmark = pytest.mark.anyio

START = {"code": "0", "text": "mine"}
BEST = START | {"code": "3", "by 1": ""}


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


def kill(repo, when, store=None):
    arguments = [repo, when, "" if store is None else store.path]
    command = [*PYTHON, "-m", "tests.support.killed_loops", *arguments]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2])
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


async def test_a_killed_judges_files_are_told_from_a_persons(repo):
    kill(repo, "in a judge")
    await writes({}).call("", workspace=repo)
    assert texts(repo) == START | {"by 2": "", "notes": "theirs\n"}


async def test_a_key_in_a_judges_command_is_not_noted(repo, tmp_path):
    judge = passes(f"KEY=sk-0123456789 cp {SnapshotStore(repo).kill_note} {tmp_path}/note")
    await CycleFlow([writes({})], observer=judge).call("fix", workspace=repo)
    assert "sk-0123456789" not in (tmp_path / "note").read_text()
