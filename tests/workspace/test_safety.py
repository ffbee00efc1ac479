"""A person's files survive: every byte, and after bad input too."""

import os
import shutil
import subprocess
import threading
import time
from contextlib import suppress

import anyio
import pytest

from loopwright import (
    BestOf,
    Cache,
    ConfigError,
    CycleFlow,
    Race,
    SequentialFlow,
    Workspace,
    WorkspaceError,
    as_agent,
)
from loopwright.core.workspace import watch
from loopwright.stores import SQLiteStore
from loopwright.temporal import Fleet
from tests.support.folders import (
    coder,
    commit_all,
    everything,
    four_tests,
    git,
    here,
    make,
    texts,
    undone,
    writes,
)
from tests.support.fork_server import PYTHON

ODD_NAMES = ["a b", "-dash", "new\nline", 'quo"te', ":(top)*", "é", "back\\slash", "git~1", "x "]


@pytest.fixture
def repo(tmp_path):
    return make(tmp_path / "repo", {"code": "0"})


@pytest.fixture(params=["small", "large"])
def any_size(request, monkeypatch):
    """A large folder is left to git alone."""
    if request.param == "large":
        monkeypatch.setattr(watch, "_MOST_ENTRIES", 0)


@pytest.fixture
def awkward(tmp_path, monkeypatch):
    """A repository with all that git would rather change or leave out."""
    repo = make(tmp_path / "repo", dict.fromkeys([*ODD_NAMES, os.fsdecode(b"\xff")], "odd"))
    make(repo, {"crlf.txt": "a\r\nb\n", "id.c": "$Id$", "binary": bytes(range(256))})
    make(repo, {"run.sh": "", "private/key": "hush", "forced.log": "tracked", "code": "0"})
    commit_all(repo)
    make(repo, {"code": "stashed"})
    git(repo, "stash")
    make(repo, {"code": "1", "untracked": "mine", ".gitignore": "*.log\n"})
    make(repo, {".gitattributes": "* text=auto eol=crlf ident filter=bad\n"})
    commit_all(make(repo / "vendor/nested", {"inner": "committed"}))
    make(repo / "vendor/nested", {"inner": "changed"})
    (repo / "empty/deeper").mkdir(parents=True)
    (repo / "link").symlink_to("nowhere")
    (repo / "folder link").symlink_to("private")
    for name, mode in {"run.sh": 0o755, "private/key": 0o600, "private": 0o700}.items():
        (repo / name).chmod(mode)
    settings = '[core]\nautocrlf=true\nsymlinks=false\nfileMode=false\n[filter "bad"]\nclean=rev\n'
    make(tmp_path, {".gitconfig": settings})
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_INDEX_FILE", str(repo / ".git/index"))  # as in a git hook
    return repo


def without_git(found):
    return {name: each for name, each in found.items() if ".git" not in name.split("/")}


def test_a_rollback_restores_every_byte_and_leaves_the_repository_alone(awkward, any_size):
    before = everything(awkward)

    def wreck(message):
        (here() / "vendor/nested/inner").unlink()
        for path in here().iterdir():
            if path.name not in (".git", "vendor"):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        make(here(), {"crlf.txt/now a folder": "", "private": "now a file", "new/file": ""})
        (here() / "new/empty/deeper").mkdir(parents=True)

    assert not undone(wreck).call_sync("", workspace=awkward).changes
    assert everything(awkward) == before


def test_a_copy_has_every_byte_and_so_has_what_comes_back_from_it(awkward, any_size):
    seen = []

    def change(message):
        seen.append(everything(here()))
        make(here(), {"crlf.txt": "c\r\n", "private/key": "new", "vendor/nested/more": ""})
        (here() / "made/empty").mkdir(parents=True)
        (here() / "empty/deeper").rmdir()
        (here() / "untracked").chmod(0o400)
        (here() / "run.sh").chmod(0o644)
        seen.append(everything(here()))

    before = without_git(everything(awkward))
    result = BestOf(change, 1, judge=lambda _: 1).call_sync("", workspace=awkward)
    assert seen == [before, without_git(everything(awkward))]
    assert len(result.changes.files) == 5


def test_an_edit_within_the_same_second_is_seen(repo, any_size):
    def same_size_and_time(message):
        before = (here() / "code").stat()
        make(here(), {"code": "1"})
        os.utime(here() / "code", ns=(before.st_atime_ns, before.st_mtime_ns))

    os.utime(repo / "code", (1, 1))
    assert as_agent(same_size_and_time).call_sync("", workspace=repo).changes.files == ("code",)


def test_ignored_files_are_no_draft_even_if_a_draft_removes_the_rule(tmp_path, any_size):
    repo = commit_all(make(tmp_path / "repo", {".gitignore": "*.log\n", "code": "0"}))
    make(repo, {".git/info/exclude": "notes", "app/notes": "mine", "app/.gitignore": ".env"})
    make(repo, {"app/.env": "hush", "app/logs/a.log": ""})
    step = writes({".gitignore": "", ".env": "new", "notes": "new", "logs/a.log": "new"})
    result = SequentialFlow([undone(step), writes({"logs/b": ""}, "b")]).call_sync(
        "", workspace=repo / "app"
    )
    assert result.changes.files == ("logs/b",)
    assert [texts(repo / "app")[name] for name in (".env", "notes", "logs/a.log")] == ["new"] * 3


@pytest.mark.parametrize("unsaved", ["lib/notes.log", "lib/.git/HEAD", "node_modules/x/index.js"])
def test_a_winners_link_does_not_replace_a_folder_that_no_snapshot_holds(repo, unsaved):
    make(repo, {".gitignore": "*.log\nnode_modules/\n", "lib/code": "", unsaved: "mine"})
    before = everything(repo)
    folder = unsaved.partition("/")[0]

    def link(message):
        shutil.rmtree(here() / folder, ignore_errors=True)
        (here() / folder).symlink_to("code")

    with pytest.raises(WorkspaceError, match=f"where the folder '{folder}' is"):
        BestOf(link, 2, judge=lambda _: 1).call_sync("", workspace=repo)
    assert everything(repo) == before


def test_a_link_that_replaces_a_folder_is_part_of_the_draft(repo):
    def link(message):
        shutil.rmtree(here() / "old")
        (here() / "old").symlink_to("new")

    make(repo, {"old/file": "1", "new/file": "2"})
    result = BestOf(link, 2, judge=lambda _: 1).call_sync("", workspace=repo)
    assert (result.changes.files, os.readlink(repo / "old")) == (("old", "old/file"), "new")


@pytest.mark.parametrize("inside", [["code/part"], []])
def test_a_folder_that_replaces_a_file_is_part_of_the_draft(repo, any_size, inside):
    def unfold(message):
        (here() / "code").unlink()
        (here() / "code").mkdir()
        make(here(), dict.fromkeys(inside, ""))

    before = everything(repo)
    undone(unfold).call_sync("", workspace=repo)
    assert everything(repo) == before
    assert as_agent(unfold).call_sync("", workspace=repo).changes.files == ("code", *inside)


def test_a_link_to_itself_in_place_of_a_folder_is_rolled_back(repo):
    def link(message):
        shutil.rmtree(here() / "old")
        (here() / "old").symlink_to("old")

    undone(link).call_sync("", workspace=make(repo, {"old/file": "1"}))
    assert texts(repo) == {"code": "0", "old/file": "1"}


def test_a_rollback_takes_away_what_the_drafts_own_rule_had_hidden(repo, any_size):
    builds = writes({".gitignore": "build/", "build/out": "made"})
    assert not undone(builds).call_sync("", workspace=repo).changes.files
    assert texts(repo) == {"code": "0"}


@pytest.mark.anyio
async def test_an_abort_while_a_races_losers_clean_up_reports_the_winners_draft(repo):
    has_drafted = anyio.Event()

    async def wins(message):
        await has_drafted.wait()
        make(here(), {"code": "winner"})
        return "winner"

    async def aborts_when_it_loses(message):
        has_drafted.set()
        try:
            await anyio.sleep_forever()
        finally:
            run.abort()

    race = Race([wins, SequentialFlow([writes({"code": "loser"}, "loser"), aborts_when_it_loses])])
    async with race.start("", workspace=repo) as run:
        result = await run.result()
    assert (result.output, texts(repo)) == ("winner", {"code": "winner"})


@pytest.mark.anyio
async def test_a_store_and_a_cache_inside_the_folder_are_never_rolled_back(repo):
    flow = CycleFlow([coder(3, 1)], observer=four_tests, cycles=2, returns="best")
    step = undone(writes({"replies/kept": ""}))
    make(repo, {".gitignore": "!runs.db*"})
    async with SQLiteStore(repo / "runs.db") as store:
        options = {"store": store, "cache": Cache(repo / "replies"), "workspace": repo}
        result = await SequentialFlow([step, flow]).call("", **options)
        assert (await store.run(result.run_id)).status == "finished"
    assert result.changes.files == ("code",)
    assert (repo / "replies/kept").exists()


def test_a_cache_that_only_a_nested_call_has_is_refused_unless_it_is_ignored(repo):
    nested = as_agent(lambda _: writes({}).call_sync("", cache=Cache(repo / "replies")).output)
    with pytest.raises(WorkspaceError, match="'replies' is in the workspace"):
        nested.call_sync("", workspace=repo)
    assert nested.call_sync("", workspace=Workspace(repo, ignore=["replies*"])).completed


@pytest.mark.services  # for Temporal's SDK
def test_a_remote_flow_is_refused(tmp_path, repo):
    remote = Fleet(store=SQLiteStore(tmp_path / "runs.db")).flow("fix")
    with pytest.raises(ConfigError, match="cannot reach this workspace"):
        remote.call_sync("", workspace=repo)


def test_a_folder_that_cannot_serve_is_refused_with_the_cause(repo, monkeypatch):
    step = writes({"code": "never"})
    with pytest.raises(WorkspaceError, match="does not exist"):
        step.call_sync("", workspace=repo / "missing")
    with pytest.raises(WorkspaceError, match="is a file"):
        step.call_sync("", workspace=repo / "code")
    with pytest.raises(WorkspaceError, match="both the workspace and a cache"):
        step.call_sync("", workspace=repo, cache=Cache(repo))
    with (repo / "huge").open("w") as huge:
        huge.truncate(2_000_000_000)
    with pytest.raises(
        WorkspaceError, match=r"has 2\.0 GB, and the limits are 200,000 files and 1"
    ):
        step.call_sync("", workspace=repo)
    assert as_agent(str).call_sync("", workspace=Workspace(repo, ignore=["huge"])).completed
    monkeypatch.setenv("PATH", str(repo))
    with pytest.raises(WorkspaceError, match="needs git"):
        step.call_sync("", workspace=repo)
    assert (repo / "code").read_text() == "0"


@pytest.mark.parametrize("options", [{"path": 3}, {"path": ""}, {"protect": [1]}, {"setup": ["a"]}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ConfigError, match="such as"):
        Workspace(**{"path": "repo"} | options)


@pytest.mark.parametrize("typed", ["test/**", "Tests/**", "repo/tests/**"])
def test_a_mistyped_protection_is_refused(repo, typed):
    make(repo, {"tests/a": ""})
    with pytest.raises(ConfigError, match=r"Did you mean 'tests/\*\*'"):
        writes({}).call_sync("", workspace=Workspace(repo, protect=[typed]))
    meant = Workspace(repo, protect=[typed, "tests/**", "conftest.py", "new/**"])
    assert writes({}).call_sync("", workspace=meant).completed


def test_on_a_full_disk_nothing_unsaved_is_overwritten(tmp_path, repo, monkeypatch):
    full = tmp_path / "full"
    script = f"""#!/bin/sh
case "$*" in *update-index*) [ -e {full} ] && echo "No space left on device" >&2 && exit 128;; esac
exec {shutil.which("git")} "$@"
"""
    (make(tmp_path / "bin", {"git": script}) / "git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")

    def fill(message):
        make(here(), {"code": "unsaved"})
        full.touch()

    with pytest.raises(WorkspaceError, match="The disk is full"):
        undone(fill).call_sync("", workspace=repo)
    assert texts(repo) == {"code": "unsaved"}
    full.unlink()
    assert writes({"code": "1"}).call_sync("", workspace=repo).changes


PAST_THE_LIMIT = """
import os, resource, sys
from tests.support.folders import here, make, undone

def fill(message):
    make(here(), {"code": os.urandom(50_000).hex()})
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

undone(fill).call_sync("", workspace=sys.argv[1])
"""


def test_when_the_system_refuses_a_write_nothing_unsaved_is_overwritten(repo):
    ran = subprocess.run([*PYTHON, "-c", PAST_THE_LIMIT, repo], capture_output=True)
    assert b"WorkspaceError: The files of" in ran.stderr
    assert len(unsaved := texts(repo)["code"]) == 100_000
    undone(writes({"code": "1"})).call_sync("", workspace=repo)
    assert texts(repo) == {"code": unsaved}


@pytest.mark.anyio
@pytest.mark.parametrize("takes_the_folder", ["before", "after"])
async def test_a_cancelled_plain_function_does_not_write_after_the_rollback(repo, takes_the_folder):
    started, returned, ended = (threading.Event() for _ in range(3))

    def slow(message):
        with suppress(BaseException):
            folder = here() if takes_the_folder == "before" else None
            started.set()
            returned.wait(0.5 if folder else 20)
            make(folder or here(), {"code": "late"})
        ended.set()

    async def other(message):
        returned.set()
        await anyio.to_thread.run_sync(ended.wait)

    async def cancels(message):
        async with anyio.create_task_group() as group:
            group.start_soon(as_agent(slow).call, "")
            await anyio.to_thread.run_sync(started.wait)
            group.cancel_scope.cancel()
        assert ended.is_set() == (takes_the_folder == "before")

    result = await SequentialFlow([cancels, other]).call("", workspace=repo)
    assert (result.changes.files, texts(repo)) == ((), {"code": "0"})


def test_unused_snapshots_are_cleared_away(tmp_path, repo, monkeypatch):
    state = tmp_path / "state"
    monkeypatch.setenv("LOOPWRIGHT_SNAPSHOTS", str(state))
    undone(writes({"large": os.urandom(500_000)})).call_sync("", workspace=repo)
    writes({}).call_sync("", workspace=make(tmp_path / "idle", {"a": ""}))

    def size():
        return sum(path.stat().st_size for path in state.rglob("*") if path.is_file())

    assert size() > 500_000
    [home] = [home for home in state.iterdir() if "rolled back" in (home / "log").read_text()]
    assert home.stat().st_mode & 0o077 == 0
    later = time.time() + 16 * 24 * 3600
    for path in state.rglob("objects/*/*"):  # git has its own clock
        os.utime(path, (1, 1))
    monkeypatch.setattr(time, "time", lambda: later)
    assert writes({"code": "1"}).call_sync("", workspace=repo).changes
    assert size() < 100_000
    assert list(state.iterdir()) == [home]
