"""A small folder is spared most of git's processes, and has the same snapshots all the same."""

import os
import shutil
import subprocess

import pytest

from loopwright import SequentialFlow, Workspace
from loopwright.core.workspace import watch
from loopwright.core.workspace.folder import Folder
from tests.support.folders import commit_all, here, make, writes


@pytest.fixture
def repo(tmp_path):
    files = {"code": "0", ".gitignore": "deps/\n*.log\n", "deps/a": "", "a.log": ""}
    return make(tmp_path / "repo", files)


def changed_files(workspace, *steps):
    return SequentialFlow(list(steps)).call_sync("", workspace=workspace).changes.files


def test_steps_that_change_nothing_start_no_git(repo, monkeypatch):
    make(commit_all(repo), {f"deps/{number}": "" for number in range(30)})
    monkeypatch.setattr(watch, "_MOST_ENTRIES", 20)

    def forbid_processes(message):
        monkeypatch.delattr(subprocess, "run")

    assert not changed_files(repo, forbid_processes, writes({"a.log": "more", "deps/b": ""}))


def test_a_write_in_the_same_tick_of_the_disks_clock_is_seen(tmp_path, repo, monkeypatch):
    def with_a_stopped_clock(self, path, clock, usual=watch.Watch.__init__):
        usual(self, path, tmp_path)

    def without_times(found):
        return watch.Status(found.st_ino, found.st_size, 0, 0)

    monkeypatch.setattr(os, "utime", lambda path: None)
    monkeypatch.setattr(watch.Watch, "__init__", with_a_stopped_clock)
    monkeypatch.setattr(watch.Status, "of", without_times)
    assert changed_files(repo, writes({"code": "1"})) == ("code",)


def test_a_file_that_was_away_while_git_looked_is_not_taken_for_ignored(repo, monkeypatch):
    def while_it_is_saved(self, index, usual=Folder._new_files):
        monkeypatch.undo()
        (self.path / "new").unlink()
        found = usual(self, index)
        make(self.path, {"new": ""})
        return found

    def write(message):
        make(here(), {"new": ""})
        monkeypatch.setattr(Folder, "_new_files", while_it_is_saved)

    assert changed_files(Workspace(repo, copy=True), write, writes({})) == ("new",)


def test_what_is_no_longer_ignored_is_looked_at_again(repo):
    def clear(message):
        (here() / "deps/a").unlink()
        os.mkfifo(here() / "pipe")
        make(here(), {".gitignore": "!deps/"})

    def replace(message):
        (here() / "pipe").unlink()
        make(here(), {"pipe": ""})

    steps = clear, writes({}, "idle"), writes({"deps/b": ""})
    assert changed_files(repo, *steps) == (".gitignore", "deps/b")
    assert changed_files(repo, writes({}), replace) == ("pipe",)


def test_many_files_can_go_at_once(repo):
    make(repo, {f"many/{number}": "" for number in range(150)})
    assert len(changed_files(repo, lambda _: shutil.rmtree(here() / "many"))) == 150
