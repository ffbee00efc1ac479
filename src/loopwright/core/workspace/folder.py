"""A folder on a disk: taking its snapshot, and making it hold another. Every method blocks."""

from __future__ import annotations

import errno
import os
import re
import stat
import subprocess
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..values.errors import WorkspaceError
from .snapshots import (
    Snapshot,
    SnapshotStore,
    joined,
    parents_of,
    split,
    without_git_variables,
)
from .watch import Survey, Watch, folders_of

MAX_FILES = 200_000
MAX_BYTES = 1_000_000_000
_ALWAYS_IGNORED = ("__pycache__/",)
_MANY = 100  # more files than this go into one pack, which is faster to write and to read
_SAME_SECOND = 1_100_000_000  # nanoseconds
_EMPTY_BLOB = "e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"


class Folder:
    """One folder, with a git index of ours that says what it held when it was last looked at.

    Attributes:
        snapshot: What it held then.
        ignored: The rules that apply beside its own `.gitignore` files.
    """

    snapshot: Snapshot

    def __init__(self, store: SnapshotStore, path: Path, notes: Path, ignored: list[str]) -> None:
        self.path = path
        self.ignored: list[str] = []
        self._store = store
        self._index = notes / "index"
        self._rules = notes / "ignored"
        self._never: Collection[str] = ()
        self._modes: dict[str, int] = {}
        # Git compares whole seconds, so it can miss a second change within one. These files
        # were that new when they were looked at, and each has its exact time here.
        self._recent: dict[str, int] = {}
        self._tree = ""  # of the index, if it has been written
        self._watch = Watch(path, clock=self._rules)
        self._usual = _usual_mode(notes)
        self._ignore([*_ALWAYS_IGNORED, *ignored])

    def _ignore(self, rules: Iterable[str]) -> None:
        self.ignored = list(dict.fromkeys([*self.ignored, *rules]))
        self._rules.write_bytes(os.fsencode("\n".join(self.ignored) + "\n"))

    def _git(self, *arguments: str, given: bytes = b"", index: Path | None = None) -> bytes:
        return self._store.git(
            *("-c", f"core.excludesFile={self._rules}", *arguments),
            given=given,
            index=index or self._index,
            folder=self.path,
            may_fail=arguments[0] == "check-ignore",  # as it does if nothing is ignored
        )

    def paths(self) -> list[str]:
        return split(self._git("ls-files", "-z"))

    def is_ignored(self, path: str) -> bool:
        return bool(self._git("check-ignore", "-z", "--stdin", given=joined([f"./{path}"])))

    # Taking snapshots

    def scan(self, *, never: Collection[str] = ()) -> Snapshot:
        """Take a first snapshot, without the paths in `never`.

        What is ignored now stays so. Otherwise a draft that removed a `.gitignore` would seem to
        have added the user's `.env`, and a rollback would take that away.
        """
        self._index.with_suffix(".lock").unlink(missing_ok=True)  # left by a kill
        self._never = never
        self._ignore(map(rule_for, never))
        ignored, tracked = self._ask_the_users_repository()
        self._ignore(map(rule_for, _lasting(ignored)))
        watch = self._watch
        with self._store.scratch() as scratch:
            empty = scratch / "index"
            paths = set(self._new_files(empty))
            watch.files = set(paths)
            survey = watch.survey()
            if survey is None or watch.may_have_new_files(survey) or self._may_have_bare(survey):
                ignored = _innermost(split(self._git(*_IGNORED_PATHS, index=empty)))
                self._ignore(map(rule_for, _lasting(ignored)))
                watch.pass_over(path for path in ignored if path.endswith("/"))
                survey = survey or watch.survey()
        paths.update(path for path in tracked if self._is_file(path))
        paths -= self._forbidden(paths)
        watch.files = set(self.paths()) if self._index.exists() else set()
        self._update(paths, gone=watch.files - paths)
        self._conclude(self._new_folders() if self._may_have_bare(survey) else ())
        watch.note(survey)
        return self.snapshot

    def add(self, paths: Iterable[str]) -> None:
        """Take these files into the snapshot, even if they are ignored."""
        if lacking := list(filter(self._is_file, set(paths) - self._watch.files)):
            self._update(lacking, gone=())
            self._conclude(self._new_folders())

    def look(self) -> Snapshot:
        """Take a snapshot. It costs little more than `git status`, and far less if small."""
        if not self.path.is_dir():
            raise self._store.failure("the folder has been removed")
        survey = self._watch.survey()
        if survey is None:
            self._watch.note(None)
            self._look_everywhere()
        elif not (self._tree and self._watch.is_as_it_was(survey)):
            self._look_into(survey)
        return self.snapshot

    def _look_everywhere(self) -> None:
        changed = self._changed_files()
        new = self._new_entries()
        has_new = any(not path.endswith("/") or os.listdir(self.path / path) for path in new)
        # Git does not list a folder as new while the index has a file of that name.
        if has_new or any(os.path.isdir(f"{self.path}/{path}") for path in changed):
            changed.update(self._new_files(self._index))
        if self._take_in(changed):
            new = self._new_folders() if new else self._emptied(changed)
        self._conclude(new)

    def _look_into(self, survey: Survey) -> None:
        watch = self._watch
        changed = watch.suspects(survey)
        # If none is known to differ, one process can clear them all. Reading them takes two.
        if changed and changed <= survey.leaves and not any(map(watch.has_changed, changed)):
            changed = self._changed_files()
        if watch.may_have_new_files(survey):
            changed.update(self._new_files(self._index))
        has_changes = self._take_in(changed)
        self._conclude(self._new_folders() if self._may_have_bare(survey) else ())
        watch.note(survey, has_declined=not has_changes)

    def _changed_files(self) -> set[str]:
        return set(split(self._git("diff-files", "-z", "--name-only")))

    def _take_in(self, changed: set[str]) -> bool:
        """Read these files again, and those that git would miss. Say whether there were any."""
        recent, self._recent = self._recent, {}
        missed = {
            path
            for path, known in recent.items()
            if self._note(path) and self._changed_at(path) != known
        }
        if paths := (changed - self._forbidden(changed)) | missed:
            self._update(paths, gone=missed)
        return bool(paths)

    def _may_have_bare(self, survey: Survey | None) -> bool:
        return survey is None or self._watch.may_have_empty_folders(survey)

    def _forbidden(self, paths: Iterable[str]) -> set[str]:
        """A `!` in a `.gitignore` outranks our own rules, but must not bring a store in."""
        return {path for path in paths if self._never and _is_within(path, self._never)}

    def _new_entries(self) -> list[str]:
        """Return the files that the index lacks, and the folders of which it has nothing."""
        return split(self._git("ls-files", "-z", "--others", "--exclude-standard", "--directory"))

    def _new_folders(self) -> list[str]:
        return [path for path in self._new_entries() if path.endswith("/")]

    def _emptied(self, changed: Iterable[str]) -> list[str]:
        """Return the folders with no file of the draft, if a removal may have left one."""
        return [] if all(map(self._is_file, changed)) else self._new_folders()

    def _new_files(self, index: Path) -> list[str]:
        """Return the files that an index lacks, also those in repositories within the folder.

        Git looks into such a repository only if the index has a path beneath it. So it is given
        one that does not exist, which the next update removes.
        """
        bait: list[str] = []
        while True:
            found = split(
                self._git("ls-files", "-z", "--others", "--exclude-standard", index=index)
            )
            self._refuse_too_many(len(found), 0)
            nested = [f"{path}.loopwright-bait" for path in found if path.endswith("/")]
            if not set(nested) - set(bait):
                return [*found, *bait]
            lines = joined(f"100644 {_EMPTY_BLOB}\t{path}" for path in nested)
            self._git("update-index", "-z", "--index-info", given=lines, index=index)
            bait += nested

    def _update(self, paths: Collection[str], gone: Collection[str]) -> None:
        """Read these files into the index again, having first taken those that are `gone` out."""
        for path in gone:
            self._modes.pop(path, None)
        sizes = {path: found.st_size for path in paths if (found := self._note(path))}
        self._refuse_too_many(len(sizes), sum(sizes.values()))
        folders = {parent for path in paths for parent in parents_of(path)}
        for folder in folders:
            self._note_folder(folder)
        # A path beneath what is now a link would be read through it.
        links = {folder for folder in folders if (self.path / folder).is_symlink()}
        present = [path for path in sizes if not links or links.isdisjoint(parents_of(path))]
        removed = {*gone, *paths}.difference(present).union(gone)
        self._tree = ""
        removing = ["--force-remove", *(f"./{path}" for path in removed), "--no-force-remove"]
        if len(removed) > _MANY:  # for a command line
            self._git("update-index", "-z", "--force-remove", "--stdin", given=joined(removed))
            removing = []
        packing = ("-c", "core.bigFileThreshold=1") if len(present) > _MANY else ()
        adding = ("-z", "--add", "--replace", "--stdin")
        self._git(*packing, "update-index", *removing, *adding, given=joined(sorted(present)))
        self._watch.files -= removed
        self._watch.files.update(present)

    def _conclude(self, bare_folders: Iterable[str]) -> None:
        """Make the snapshot. `bare_folders` are those that hold no file of the draft."""
        for path in [path for path in self._modes if path.endswith("/")]:
            self._note_folder(path[:-1])
        modes = dict(self._modes)
        for top in bare_folders:
            modes.update(self._empty_folders(top.rstrip("/")))
        self._tree = self._tree or self._git("write-tree").decode().strip()
        self.snapshot = self._store.snapshot(self._tree, modes)

    def _empty_folders(self, folder: str) -> Iterator[tuple[str, int]]:
        with suppress(OSError):  # it has just gone, or is not ours to read
            entries = list((self.path / folder).iterdir())
            if not entries:
                yield f"{folder}/", stat.S_IMODE((self.path / folder).stat().st_mode)
            elif all(map(_is_plain_folder, entries)):
                for entry in entries:
                    yield from self._empty_folders(f"{folder}/{entry.name}")

    def _stat(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(f"{self.path}/{path}")
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return None
            raise

    def _is_file(self, path: str) -> bool:
        found = self._stat(path)
        return found is not None and (stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode))

    def _changed_at(self, path: str) -> int:
        found = self._stat(path)
        return 0 if found is None else found.st_ctime_ns

    def _note(self, path: str) -> os.stat_result | None:
        """Take note of a file's mode and time, and return its status unless it is no file."""
        self._modes.pop(path, None)
        found = self._stat(path)
        if found is None or not (stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)):
            return None
        mode = stat.S_IMODE(found.st_mode)
        if stat.S_ISREG(found.st_mode) and mode not in (self._usual, self._usual & 0o666):
            self._modes[path] = mode
        if time.time_ns() - found.st_ctime_ns < _SAME_SECOND:
            self._recent[path] = found.st_ctime_ns
        return found

    def _note_folder(self, path: str) -> None:
        self._modes.pop(f"{path}/", None)
        found = self._stat(path)
        if found and stat.S_ISDIR(found.st_mode) and stat.S_IMODE(found.st_mode) != self._usual:
            self._modes[f"{path}/"] = stat.S_IMODE(found.st_mode)

    def _refuse_too_many(self, files: int, size: int) -> None:
        if files > MAX_FILES or size > MAX_BYTES:
            amount = f"{files:,} files" if files > MAX_FILES else f"{size / 1e9:.1f} GB"
            raise WorkspaceError(
                f"The workspace {str(self._store.path)!r} has {amount}, and the limits are "
                f"{MAX_FILES:,} files and {MAX_BYTES / 1e9:g} GB. Name a smaller folder, or list "
                "what is no part of the work in .gitignore or in Workspace(ignore=[...])."
            )

    def _ask_the_users_repository(self) -> tuple[list[str], list[str]]:
        """Return what it ignores by rules of its own, and what it tracks regardless."""

        def ask(*arguments: str) -> list[str]:
            command = [self._store.program, "-c", "core.fsmonitor=false", *arguments]
            environment = without_git_variables() | {"GIT_OPTIONAL_LOCKS": "0"}
            ran = subprocess.run(
                command, input=b".\0", capture_output=True, cwd=self.path, env=environment
            )
            return split(ran.stdout)

        if not any((folder / ".git").exists() for folder in (self.path, *self.path.parents)):
            return [], []
        is_top = (self.path / ".git").exists()
        if not is_top and ask("check-ignore", "-z", "--stdin"):  # all of it, so it is no project's
            return [], []
        listed = ask(*_IGNORED_PATHS, "--cached", "-t")  # a letter and a space before each
        ignored = [each[2:] for each in listed if each[0] == "?"]
        return _innermost(ignored), [each[2:] for each in listed if each[0] != "?"]

    # Putting snapshots back

    def fill(self, snapshot: Snapshot) -> None:
        """Make a new, empty folder hold a snapshot."""
        self._git("read-tree", "--reset", "-u", snapshot.tree)
        self._set_modes(snapshot, ())
        # Nobody else knows the folder yet, so all that is in it is the snapshot's.
        survey = self._watch.survey()
        self._watch.files = set(self.paths() if survey is None else survey.leaves)
        self._watch.note(survey)
        for path in self._watch.files:
            self._note(path)

    def check_out(self, snapshot: Snapshot) -> None:
        """Make the folder hold a snapshot. Git refuses if a file changed after the last look."""
        before = self._store.modes(self.snapshot)
        after = self._store.modes(snapshot)
        changed = self._store.changed_paths(self.snapshot, snapshot)
        self._refuse_to_bury(snapshot, changed)
        for path in sorted(before.keys() - after.keys(), reverse=True):
            self._drop_mode(path)
        if self.snapshot.tree != snapshot.tree:
            if before:  # a change of mode must not look like one of content
                self._git("update-index", "-q", "--refresh")
            self._git("read-tree", "-m", "-u", self.snapshot.tree, snapshot.tree)
            for path, difference in self._store.differences(self.snapshot, snapshot).items():
                if difference.is_removal:
                    self._watch.files.discard(path)
                else:
                    self._watch.files.add(path)
        self._watch.forget(changed)
        self._set_modes(snapshot, changed)
        # A rule that has just gone may have hidden files of the draft that has gone with it.
        has_new_rules = any(path.rpartition("/")[2] == ".gitignore" for path in changed)
        if has_new_rules and self.look().tree != snapshot.tree:
            self._store.keep(self.snapshot, "replaced")
            self.check_out(snapshot)

    def _refuse_to_bury(self, snapshot: Snapshot, changed: Iterable[str]) -> None:
        """To put a file where a folder is, git removes all that is in it, saved or not."""
        folders = {path for path in changed if _is_plain_folder(self.path / path)}
        if not folders:
            return
        saved = set(self.paths())
        for folder in folders.intersection(self._store.paths(snapshot)):
            for entry in (self.path / folder).rglob("*"):
                path = entry.relative_to(self.path).as_posix()
                if not (path in saved or _is_plain_folder(entry) or "__pycache__/" in path):
                    self._store.keep(snapshot, "not applied")
                    raise WorkspaceError(
                        f"The draft has a file or a link where the folder {folder!r} is, and no "
                        f"snapshot holds what is in that, such as {path!r}. Nothing was touched. "
                        f"To apply it, move the folder away and run `loopwright snapshots "
                        f"{self._store.path} --restore {snapshot.label}`."
                    )

    def _drop_mode(self, path: str) -> None:
        """Remove an empty folder, or give a path the usual mode."""
        if (found := self._stat(path.rstrip("/"))) is None or stat.S_ISLNK(found.st_mode):
            return
        is_plain = stat.S_ISREG(found.st_mode) and not found.st_mode & stat.S_IXUSR
        os.chmod(self.path / path, self._usual & 0o666 if is_plain else self._usual)
        if path.endswith("/"):
            with suppress(OSError):  # at the first that is not empty
                for folder in parents_of(path):
                    os.rmdir(self.path / folder)

    def _set_modes(self, snapshot: Snapshot, written: Collection[str]) -> None:
        modes = self._store.modes(snapshot)
        for path, mode in sorted(modes.items(), reverse=True):  # a folder after what is in it
            target = self.path / path
            if target.resolve() != target:  # a merge has put a link in its place
                continue
            if path.endswith("/"):
                with suppress(FileExistsError, NotADirectoryError):  # or a file
                    target.mkdir(parents=True, exist_ok=True)
            found = self._stat(path)
            if found is not None and stat.S_IMODE(found.st_mode) != mode:
                target.chmod(mode)
        self._modes = dict(modes)
        for path in written:
            self._note(path)
        self._tree = snapshot.tree
        self.snapshot = snapshot

    def disown_new_files(self) -> None:
        """Ignore from now on all that has appeared since the last look."""
        empty = folders_of(self._store.modes(self.snapshot))
        self._ignore(rule_for(path) for path in self._new_entries() if path not in empty)


_IGNORED_PATHS = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")


def last_change(folder: Path, path: str) -> float:
    """Return when a file last changed or, if it has gone, when the folder round it did."""
    for each in (path, *parents_of(path)):
        with suppress(OSError):
            return (folder / each).lstat().st_ctime
    return folder.lstat().st_ctime


def rule_for(path: str) -> str:
    """Return the line of a `.gitignore` that matches this one path."""
    return "/" + re.sub(r"[\r\n]", "?", re.sub(r"([\\*?\[ ])", r"\\\1", path))


def _innermost(ignored: list[str]) -> list[str]:
    """Drop the folders that git lists only because all that is now in them is ignored."""
    outer = folders_of(path.rstrip("/") for path in ignored)
    return [path for path in ignored if path not in outer]


def _lasting(ignored: list[str]) -> list[str]:
    """Return those that need a rule of their own to stay ignored."""
    return [path for path in ignored if "__pycache__/" not in path]


def _is_within(path: str, tops: Collection[str]) -> bool:
    return path in tops or any(parent in tops for parent in parents_of(path))


def _is_plain_folder(path: Path) -> bool:
    return path.name != ".git" and path.is_dir() and not path.is_symlink()


def _usual_mode(folder: Path) -> int:
    """Return the mode of a new folder. `os.umask` can be read only by changing it for all."""
    probe = folder / f"probe-{os.urandom(4).hex()}"
    probe.mkdir()
    mode = probe.stat().st_mode & 0o777
    probe.rmdir()
    return mode
