"""Knowing without git that a small folder is as it was. Every method blocks.

A folder is looked at several times for each step, and mostly nothing has happened. Git takes two
processes to say so, which cost as much as listing a thousand files here. So a small folder is
surveyed first, and git is asked only about what the survey cannot vouch for. Git alone says what
is ignored, and what a file holds.

A survey is taken before git reads, so a write between the two shows in the next one. It opens no
file: closing one would drop the locks that this process has on it, such as SQLite's.
"""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .snapshots import parents_of

_MOST_ENTRIES = 500
_LONGEST_TICK = 12  # milliseconds that a survey waits for the disk's clock
_COARSEST_CLOCK = 2_100_000_000  # nanoseconds; FAT has even seconds


class Status(NamedTuple):
    """What any write to a file alters, unless it comes in the same tick as the one before."""

    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, found: os.stat_result) -> Status:
        return cls(found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


class Survey(NamedTuple):
    """A folder at one moment. The path of a folder in it ends in `/`.

    Attributes:
        modes: Of all that is there.
        statuses: Of the files, except those that are so new that a write might not show.
        leaves: The files, and the folders that were not entered.
    """

    modes: dict[str, int]
    statuses: dict[str, Status]
    leaves: set[str]


class Watch:
    """What git has been told of one folder, to hold a new survey against.

    Attributes:
        files: The paths in the index.
    """

    def __init__(self, path: Path, clock: Path) -> None:
        self.files: set[str] = set()
        self._path = path
        self._clock = clock  # any file of ours
        self._modes: dict[str, int] | None = None
        self._read: dict[str, Status] = {}  # the files, as they were when git last read them
        self._rules: dict[str, Status | None] = {}  # each `.gitignore`
        self._declined: dict[str, int] = {}  # the leaves that git has not taken, and their modes
        self._ignored_folders: set[str] = set()
        self._is_large = False

    def pass_over(self, folders: Iterable[str]) -> None:
        """Keep surveys out of these folders, which git has said that it ignores."""
        self._ignored_folders = set(folders)
        self._is_large = False

    def survey(self) -> Survey | None:
        """List the folder, unless it is too large for that to pay, or a part cannot be read."""
        if self._is_large or len(self.files) > _MOST_ENTRIES:
            return None
        try:
            return self._survey()
        except OSError:
            return None

    def _survey(self) -> Survey | None:
        closed = self._ignored_folders and self._ignored_folders - folders_of(self.files)
        found: dict[str, os.stat_result] = {}
        leaves = set()
        waiting = [""]
        while waiting:
            folder = waiting.pop()
            with os.scandir(f"{self._path}/{folder}") as entries:
                for entry in entries:
                    if len(found) == _MOST_ENTRIES:
                        self._is_large = True
                        return None
                    status = entry.stat(follow_symlinks=False)
                    is_folder = stat.S_ISDIR(status.st_mode)
                    path = f"{folder}{entry.name}/" if is_folder else folder + entry.name
                    found[path] = status
                    if entry.name == ".git":
                        continue
                    if is_folder and path not in closed:
                        waiting.append(path)
                    else:
                        leaves.add(path)
        modes = {path: each.st_mode for path, each in found.items()}
        files = {path: found[path] for path in leaves if not path.endswith("/")}
        return Survey(modes, self._reliable(files), leaves)

    def _reliable(self, files: dict[str, os.stat_result]) -> dict[str, Status]:
        """Return the statuses that any write from now on will alter.

        A disk's clock moves in ticks, and two writes in one tick leave the same status. So this
        waits for the next tick, which is a few milliseconds away. The clock is read by touching a
        file of ours. That says nothing of another disk, where a file must be seconds old.
        """
        wanted = files.keys() - self._declined.keys()  # a log may be written in every tick
        newest = max((files[path].st_ctime_ns for path in wanted), default=0)
        for _ in range(_LONGEST_TICK):
            os.utime(self._clock)
            clock = self._clock.stat()
            if clock.st_ctime_ns != newest:
                break
            time.sleep(0.001)
        elsewhere = time.time_ns() - _COARSEST_CLOCK
        return {
            path: Status.of(each)
            for path, each in files.items()
            if each.st_ctime_ns < (clock.st_ctime_ns if each.st_dev == clock.st_dev else elsewhere)
        }

    def is_as_it_was(self, survey: Survey) -> bool:
        is_same = survey.modes == self._modes and not self.may_have_new_files(survey)
        return is_same and not self.suspects(survey)

    def suspects(self, survey: Survey) -> set[str]:
        """Return the files of the index that may have changed since git read them."""
        same = {path for path, _ in self._read.items() & survey.statuses.items()}
        return self.files - same

    def has_changed(self, path: str) -> bool:
        """Say whether a suspect is one by its status, and not merely for want of one."""
        return path in self._read

    def may_have_new_files(self, survey: Survey) -> bool:
        others = self._other_leaves(survey)
        is_known = others.items() <= self._declined.items()
        return not is_known or bool(others and self._with_new_rules(survey))

    def _other_leaves(self, survey: Survey) -> dict[str, int]:
        return {path: survey.modes[path] for path in survey.leaves - self.files}

    def may_have_empty_folders(self, survey: Survey) -> bool:
        """Say whether a folder has no file in it, and none of the index beneath it."""
        folders = {path for path in survey.modes if path.endswith("/")} - survey.leaves
        files = (path for path in survey.leaves if not path.endswith("/"))
        with_files = {path[: path.rfind("/") + 1] for path in files}
        others = folders - with_files - folders_of(self.files)
        return any(not f"/{path}".endswith("/.git/") for path in others)

    def _with_new_rules(self, survey: Survey) -> tuple[str, ...]:
        """Return the folders whose `.gitignore` may have changed."""
        rules = _rules_in(survey)
        same = {path for path, status in rules.items() & self._rules.items() if status}
        return tuple(path.removesuffix(".gitignore") for path in {*rules, *self._rules} - same)

    def note(self, survey: Survey | None, *, has_declined: bool = False) -> None:
        """Note that the index has caught up with a survey.

        `has_declined` says that git, with the index as it now is, takes none of the other leaves.
        """
        survey = survey or Survey({}, {}, set())
        if self._modes is not None and (tops := self._with_new_rules(survey)):
            self._ignored_folders = {
                path for path in self._ignored_folders if not path.startswith(tops)
            }
            self._declined = {}
        others = self._other_leaves(survey)
        self._declined = dict(others.items() & self._declined.items())
        if has_declined:
            for path in others.keys() - self._declined.keys():
                if path.endswith("/") or self._has_stayed(path, survey):
                    self._declined[path] = others[path]
        self._modes = survey.modes
        self._rules = _rules_in(survey)
        self._read = {path: each for path, each in survey.statuses.items() if path in self.files}

    def _has_stayed(self, path: str, survey: Survey) -> bool:
        """An editor may move a file away just while git looks, which is no verdict on it."""
        try:
            return Status.of(os.lstat(f"{self._path}/{path}")) == survey.statuses.get(path)
        except OSError:
            return False

    def forget(self, paths: Iterable[str]) -> None:
        """Have git check these files, which it has written. Someone may have come just after."""
        for path in paths:
            self._read.pop(path, None)


def folders_of(paths: Iterable[str]) -> set[str]:
    """Return the folders that these paths are in, each with a `/` at its end."""
    return {f"{parent}/" for path in paths for parent in parents_of(path)}


def _rules_in(survey: Survey) -> dict[str, Status | None]:
    paths = (path for path in survey.leaves if f"/{path}".endswith("/.gitignore"))
    return {path: survey.statuses.get(path) for path in paths}
