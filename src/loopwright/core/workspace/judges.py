"""Telling what a judge's command writes in the user's folder from what a person saves meanwhile.

A command does the same again, and a person does not. So if unexpected files have changed, it is
run in a copy too. What that does not explain stays, as when it is cut short: a test's leftover does
less harm in the folder than a person's file would out of it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from itertools import takewhile
from pathlib import Path
from threading import Event

from ..values.errors import WorkspaceError
from .others import Writes
from .snapshots import Snapshot, SnapshotStore, parents_of
from .tree import Use, WorkingTree

_MOST_RANDOM_NAMES = 100  # that are paired up after one run, since each is compared with all
_NUMBER = r"(?=[^/]*\d)[-0-9a-f_.:T]+"  # or a time, or a hexadecimal id


def expect_known_writes(tree: WorkingTree, use: Use) -> None:
    """Note that a judge's command may write what those of judges have written so far."""
    known = tree.project.judges_writes
    use.writes.patterns = known.patterns
    tree.declare(use.call, *known.paths)


def find_writes(tree: WorkingTree, use: Use, rerun: Callable[[Path], object], stop: Event) -> None:
    """Credit a judge's command with what it has just written. It blocks."""
    project = tree.project
    store = project.store
    seen, found = tree.peek()
    changed = store.changed_entries(seen, found)
    if not stop.is_set() and use.writes.among(store, seen, found) != changed:
        trial = WorkingTree(project, seen)
        # Its setup may fail, which a call with no branches never needed.
        with closing(trial), suppress(WorkspaceError):
            rerun(trial.prepare(stop).path)
            learnt = _writes_of_two_runs(store, seen, found, trial.look())
            project.judges_writes = Writes.of_all([project.judges_writes, learnt])
    use.writes.paths = changed & project.judges_writes.paths
    use.writes.patterns = project.judges_writes.patterns
    if use.writes.paths:  # someone may have saved a file that the command rewrites
        project.others.doubt(use.writes.paths.intersection(store.paths(seen)))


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
