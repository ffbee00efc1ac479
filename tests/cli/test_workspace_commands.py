"""`--workspace` on the commands, and `loopwright snapshots`."""

import json
import re
import shlex

import pytest

from tests.support.folders import make, texts

FIXER = """
from loopwright import CycleFlow, SequentialFlow, ask
from loopwright.workspace import passes
from tests.support.folders import coder, four_tests, four_tidy_tests, here, make, writes

async def confirm(message):
    return await ask("Go on?")

fix = CycleFlow([coder(3, 1)], observer=four_tests, cycles=2, returns="best", name="fix")
asks = SequentialFlow([writes({"code": "2"}), confirm, writes({"more": ""}, "more")], name="asks")
four = writes({"code": "4"})
tests = passes("grep 4 code")

def step(message):
    make(here(), {"code": str(int((here() / "code").read_text()) + 1)})

counts = CycleFlow([step], observer=four_tests, cycles=2, name="counts")
once = CycleFlow([step], observer=four_tidy_tests, cycles=1, name="once")
"""


@pytest.fixture
def repo(folder):
    return make(folder, {"fixer.py": FIXER, "repo/code": "0"}) / "repo"


def test_what_a_rollback_displaced_can_be_brought_back(command, repo):
    ran = command("run", "fixer.py:fix", "go", "--workspace", "repo", "--json")
    assert (json.loads(ran.out)["changes"]["files"], texts(repo)) == (["code"], {"code": "3"})
    assert "Taken back: changes to 'code'" in ran.err
    displaced = json.loads(ran.out)["changes"]["displaced"]
    assert sum("code" in paths for paths in displaced.values()) == 1
    [lost] = re.findall(r"(\S+) .* cycle 2: 'code'", command("snapshots", "repo").out)
    assert command("snapshots", "repo", "--restore", lost, "--to", "aside").code == 0
    assert (texts(repo.with_name("aside")), texts(repo)) == ({"code": "1"}, {"code": "3"})

    make(repo, {"unsaved": "mine"})
    replaced = command("snapshots", "repo", "--restore", lost).err.split()[-1].rstrip(".")
    assert texts(repo) == {"code": "1"}
    command("snapshots", "repo", "--restore", replaced)
    assert texts(repo) == {"code": "3", "unsaved": "mine"}

    assert "is not empty" in command("snapshots", "repo", "--restore", lost, "--to", "aside").err
    assert "No snapshot" in command("snapshots", "repo", "--restore", "nonsense").err
    assert command("snapshots", "repo", "--clear").code == 0
    assert "There are no snapshots" in command("snapshots", "repo").err


def test_run_and_show_give_the_command_that_brings_back_a_lost_edit(command, repo):
    stored = ("--store", "runs.db")
    ran = command("run", "fixer.py:fix", "go", "--workspace", "repo", "--run-id", "job", *stored)
    shown = command("show", "job", *stored).out
    assert "changed  'code'\n" in shown
    for name, said in (("ran", ran.err), ("shown", shown.replace(" FOLDER", " repo"))):
        [restore] = re.findall(r"changes to 'code'.*`loopwright (.*) NEW_FOLDER`", said)
        command(*shlex.split(restore), name)
        assert texts(repo.with_name(name))["code"] == "1"


def test_the_commands_that_a_pause_and_a_refusal_print_work(command, repo):
    paused = command("run", "fixer.py:asks", "go", "--workspace", "repo", "--store", "repo/runs.db")
    resume = shlex.split(re.search(r"loopwright (resume .*) <", paused.err)[1])
    make(repo, {"code": "a person's"})
    refused = command(*resume, "yes")
    assert refused.code != 0
    command(*shlex.split(re.search(r"`loopwright (snapshots .*?)`", refused.err)[1]))
    assert command(*resume, "yes").code == 0
    assert sorted(path.name for path in repo.glob("[cm]*")) == ["code", "more"]


def test_protect_needs_a_workspace_and_rejects_a_draft(command, repo):
    run = ["run", "fixer.py:four", "go", "--protect", "code"]
    assert "add --workspace" in command(*run).err
    assert command(*run, "--workspace", "repo").code == 4


def test_each_row_may_name_its_folder(command, repo, folder):
    make(folder, {"rows.csv": "name,task\nrepo,go\n,go\n"})
    options = ["--message", "task", "--workspace", "{name}"]
    assert (
        "names no folder"
        in command("batch", "fixer.py:four", "rows.csv", *options, "--out", "o.jsonl").err
    )
    assert "+4" in json.loads((folder / "o.jsonl").read_text().splitlines()[0])["diff"]
    evaluated = command(
        "eval", "fixer.py:four", "--rows", "rows.csv", *options, "--scorer", "fixer.py:tests"
    )
    assert "0.5" in evaluated.out
    assert texts(repo) == {"code": "0"}


def test_a_fork_starts_from_the_files_of_its_point(command, repo):
    where = ["--workspace", "repo", "--store", "runs.db"]
    command("run", "fixer.py:counts", "go", *where, "--run-id", "job")
    assert texts(repo) == {"code": "2"}
    forked = command(
        "fork", "fixer.py:counts", "job", *where, "--before", "cycle 2", "--set", "cycles=3"
    )
    assert texts(repo) == {"code": "3"}, forked.err


def test_a_worker_goes_on_in_the_folder(command, repo):
    where = ["--workspace", "repo", "--store", "runs.db"]
    paused = command("run", "fixer.py:asks", "go", *where, "--run-id", "job", "--json")
    [question] = json.loads(paused.out)["questions"]
    assert command("answer", "job", question["id"], "yes", "--store", "runs.db").code == 0
    worked = command("worker", "fixer.py:asks", *where, "--once")
    assert texts(repo) == {"code": "2", "more": ""}, worked.err


def test_a_tuning_scores_files_and_leaves_the_folder(command, repo, folder):
    make(folder, {"rows.csv": "task\n" + "".join(f"Mend bug {n}\n" for n in range(10))})
    rows = ["--rows", "rows.csv", "--message", "task", "--workspace", "repo"]
    make(repo, {"code": "2"})
    tuned = command(
        "tune", "fixer.py:once", *rows, "--scorer", "fixer.py:tests", "--try", "cycles=2"
    )
    assert "cycles=2" in tuned.out.replace(" ", ""), tuned.err
    assert texts(repo) == {"code": "2"}
