"""Telling what a judge's command writes in the user's folder from what a person saves meanwhile.

A command does the same again, and a person does not. So if unexpected files have changed, it is
run in a copy too, even after a cancellation or a kill. What that does not explain stays: a test's
leftover does less harm in the folder than a person's file would out of it.
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from itertools import takewhile
from threading import Event
from typing import Any

from ..values.errors import WorkspaceError
from ..values.redaction import redact_plain
from .commands import Command, Ran, environment_for
from .folder import Folder, last_change
from .others import OthersWork, Writes
from .settings import Workspace
from .snapshots import Snapshot, SnapshotStore, parents_of
from .tree import Project, Use, WorkingTree

# A second run may take so many times as long as the first, and so many seconds more.
_SLOWER = 1.5
_MARGIN = 3.0
_MOST_RANDOM_NAMES = 100  # that are paired up after one run, since each is compared with all
_NUMBER = r"(?=[^/]*\d)[-0-9a-f_.:T]+"  # or a time, or a hexadecimal id


def judge_in_users_folder(tree: WorkingTree, use: Use, command: Command, stop: Event) -> Ran:
    """Run a judge's command, and credit it with what it has written. It blocks."""
    project = tree.project
    store = project.store
    began = time.time()
    rerun = {
        "command": command.text,
        "inherited": environment_for(command.original, command.original, {}),
        "setup": project.workspace.setup,
        "began": began,
    }
    # No key is noted, and any value of `env=` may be one. Without them, it is another command.
    if not command.variables and redact_plain(rerun) == rerun:
        use.rerun = rerun
    use.writes.patterns = project.judges_writes.patterns
    tree.declare(use.call, *project.judges_writes.paths)
    ran = command.run(command.original, stop)

    seen, found = tree.peek()
    known = _SecondRun(project, seen, found, began, stop).explain(command, ran.status is None)
    project.judges_writes = Writes.of_all([project.judges_writes, known])
    use.writes.paths = Writes(known.paths).among(store, seen, found)
    use.writes.patterns = known.patterns
    if use.writes.paths:  # someone may have saved a file that the command rewrites
        project.others.doubt(use.writes.paths.intersection(store.paths(seen)))
    return ran


def writes_of_killed_judge(
    store: SnapshotStore, folder: Folder, rerun: Any, seen: Snapshot, found: Snapshot, known: Writes
) -> Writes:
    """Return what is `known`, and what the command of a `Use.rerun` turns out to write."""
    workspace = Workspace(store.path, setup=rerun["setup"])
    command = Command(rerun["command"], store.path, 0, rerun["inherited"])
    stop = Event()
    stop.set()
    with store.scratch() as copies:
        project = Project(workspace, store, seen, folder.ignored, copies, OthersWork(store))
        project.judges_writes = known
        return _SecondRun(project, seen, found, rerun["began"], stop).explain(command, True)


class _SecondRun:
    """A run in a copy, to explain the changes from `seen` to `found`. It is its own `Stop`.

    If the call is stopped, this is its clean-up and must go on. But a person's change is never
    explained, so it then gets only about as long as the first run took to make the changes.
    """

    def __init__(
        self, project: Project, seen: Snapshot, found: Snapshot, began: float, stop: Event
    ) -> None:
        self._store = project.store
        self._seen = seen
        self._found = found
        self._stop = stop
        self._known = project.judges_writes
        self._copy = WorkingTree(project, seen)
        changed_at = (last_change(self._store.path, path) for path in self._unexplained())
        latest = min(max(changed_at, default=began), time.time())  # a disk may have its own clock
        self._allowed = _SLOWER * max(0, latest - began) + _MARGIN
        self._deadline: float | None = None  # which holds only once the call is stopped
        self._was_cut_short = False
        self._next_look = 0.0

    def explain(self, command: Command, was_cut_short: bool) -> Writes:
        """Return all that judges are now known to write."""
        if self._unexplained():
            # Its setup may fail, which a call with no branches never needed.
            with closing(self._copy), suppress(WorkspaceError):
                folder = self._copy.prepare(self)
                self._deadline = time.monotonic() + self._allowed
                self._was_cut_short = was_cut_short
                command._replace(seconds=max(command.seconds, self._allowed)).run(folder.path, self)
                self._look()
        return self._known

    def is_set(self) -> bool:
        now = time.monotonic()
        if self._stop.is_set():
            self._deadline = self._deadline or now + self._allowed  # a setup has as long again
            if now > self._deadline:
                return True
        elif not self._was_cut_short:  # it will end by itself, and tidy up after itself
            return False
        if not self._copy.has_copy or now < self._next_look:
            return False
        with suppress(WorkspaceError):  # a file may go while it is being read
            self._look()
        is_explained = not self._unexplained()
        self._next_look = time.monotonic() + (time.monotonic() - now)  # half the time, at most
        return is_explained

    def _look(self) -> None:
        """Add to what earlier looks have shown, since a command may remove a file again."""
        _, second = self._copy.peek()
        learnt = _writes_of_two_runs(self._store, self._seen, self._found, second)
        self._known = Writes.of_all([self._known, learnt])

    def _unexplained(self) -> set[str]:
        changed = self._store.changed_entries(self._seen, self._found)
        return changed - self._known.among(self._store, self._seen, self._found)


def _writes_of_two_runs(
    store: SnapshotStore, old: Snapshot, first: Snapshot, second: Snapshot
) -> Writes:
    """Return what a command writes, by two runs on `old`. People had a hand only in the `first`.

    A name that only the second run made, such as `run-17.log`, had another in the first. That is
    taken to be the most similar of the new names beside it.
    """
    found = Writes(store.changed_entries(old, second))
    before = _with_folders([*store.paths(old), *store.modes(old)])
    in_first = _with_folders(store.changed_entries(old, first)) - before
    in_second = _with_folders(found.paths) - before
    unexplained = sorted(in_first - in_second)
    for path in sorted(in_second - in_first)[:_MOST_RANDOM_NAMES]:
        alike = [each for other in unexplained if (each := _pattern_for(path, other))]
        if alike:
            found.patterns.add(max(alike)[1])
    return found


def _with_folders(entries: Iterable[str]) -> set[str]:
    return {path for entry in entries for path in (entry.rstrip("/"), *parents_of(entry))}


def _pattern_for(one: str, other: str) -> tuple[int, str] | None:
    """If two paths differ as made-up names do, return how much they share, and their pattern."""
    start = _shared_start(one, other)
    end = _shared_start(one[len(start) :][::-1], other[len(start) :][::-1])[::-1]
    start = start.rstrip("0123456789")  # two numbers may begin or end alike by chance
    end = end.lstrip("0123456789")
    mine, theirs = (path[len(start) : len(path) - len(end)] for path in (one, other))
    if re.fullmatch(_NUMBER, mine):
        middle = _NUMBER
    elif len(start.rpartition("/")[2]) >= 3 and len(mine) >= 6:  # a stem and letters, as `tempfile`
        middle = rf"\w{{{len(mine)}}}"
    else:
        return None
    if not (re.fullmatch(middle, mine) and re.fullmatch(middle, theirs)):
        return None
    return len(start + end), f"{re.escape(start)}{middle}{re.escape(end)}(/.*)?"


def _shared_start(one: str, other: str) -> str:
    same = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
    return "".join(letter for letter, _ in same)
