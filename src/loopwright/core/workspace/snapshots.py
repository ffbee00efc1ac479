"""Snapshots of one folder, as objects in a git store of our own.

The user's repository is never written, and none of their git settings apply: a filter or a rule
for line ends would change bytes on the way in or out. Every method here blocks.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
from base64 import b64encode
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import NamedTuple

from ..values.changes import FileChanges
from ..values.errors import WorkspaceError

KEPT_DAYS = 14
DAY = 24 * 60 * 60
START = "at the start of a call"  # why a snapshot is in the log
END = "at the end of a call"
AFTER_A_STEP = "after a step"
_LONGEST_DIFF = 1_000_000
_LARGEST_PACK = 10_000_000  # bytes
_REMEMBERED = 8_000_000  # bytes of git's answers, beside the latest two
_ABSENT = "000000"  # git's mode for the side of a difference that has no file
_FOLDER = "040000"
_COMPARE = ("diff-tree", "-r", "-t", "-z", "--raw")

_CONFIG = """\
[core]
    repositoryformatversion = 0
    bare = true
    logAllRefUpdates = false
    protectNTFS = false
    protectHFS = false
    quotePath = false
    compression = 1
    attributesFile = /dev/null
    excludesFile = /dev/null
[index]
    version = 4
[gc]
    auto = 0
"""
# These outrank every `.gitattributes` in the folder.
_ATTRIBUTES = "* -text -crlf -filter -ident !eol !working-tree-encoding !diff !merge\n"

STATE_FOLDER = ContextVar("loopwright.snapshots", default="")  # outranks the environment

Modes = Mapping[str, int]


class Snapshot(NamedTuple):
    """The files of a folder at one moment.

    Git knows only whether a file can be run, and no empty folders. So `modes` names a blob with
    the rest: each unusual mode, and each empty folder, whose path ends in `/`. Most have none.
    """

    tree: str
    modes: str = ""

    @property
    def id(self) -> str:
        return f"{self.tree}-{self.modes}" if self.modes else self.tree

    @property
    def label(self) -> str:
        """A short form of `id`, for people."""
        return f"{self.tree[:10]}-{self.modes[:4]}" if self.modes else self.tree[:10]

    @classmethod
    def parse(cls, text: str) -> Snapshot:
        tree, _, modes = text.partition("-")
        return cls(tree, modes)


class Difference(NamedTuple):
    """One path in two trees, with its mode and object in each."""

    old_mode: str
    new_mode: str
    old: str
    new: str

    @property
    def is_removal(self) -> bool:
        return self.new_mode == _ABSENT

    @property
    def is_folder(self) -> bool:
        return _FOLDER in (self.old_mode, self.new_mode)


class LogLine(NamedTuple):
    at: float
    snapshot: Snapshot
    why: str


def state_folder() -> Path:
    """Return the folder that holds the snapshots of all workspaces."""
    if chosen := STATE_FOLDER.get() or os.environ.get("LOOPWRIGHT_SNAPSHOTS"):
        return Path(chosen).expanduser().resolve()
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(state, "loopwright", "snapshots").expanduser().resolve()


def without_git_variables() -> dict[str, str]:
    """Return the environment, less what a git hook round this process has pointed elsewhere."""
    return {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}


def pack_to_json(pack: bytes) -> str:
    """Return a pack as a journal holds it, or nothing if it is too large for that."""
    return b64encode(pack).decode() if len(pack) <= _LARGEST_PACK else ""


def joined(paths: Iterable[str]) -> bytes:
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def split(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


class _Answers:
    """What git has lately said of objects. They never change, and each question is a process."""

    def __init__(self) -> None:
        self._answers: dict[tuple[str, ...], bytes] = {}
        self._size = 0
        self._lock = Lock()  # branches share a store

    def get(self, question: tuple[str, ...]) -> bytes | None:
        return self._answers.get(question)

    def add(self, question: tuple[str, ...], answer: bytes) -> None:
        with self._lock:
            if question not in self._answers:
                self._answers[question] = answer
                self._size += _size_of(question, answer)
            while self._size > _REMEMBERED and len(self._answers) > 2:
                oldest = next(iter(self._answers))
                self._size -= _size_of(oldest, self._answers.pop(oldest))


def _size_of(question: tuple[str, ...], answer: bytes) -> int:
    return sum(map(sys.getsizeof, (question, *question, answer)))


class SnapshotStore:
    """The snapshots of the folder at `path`. They are in `home`, with a log of those to keep."""

    def __init__(self, path: Path) -> None:
        program = shutil.which("git")
        if program is None:
            raise WorkspaceError(
                "A workspace needs git for its snapshots, and there is none on PATH. Install it. "
                "The folder itself need not be a repository."
            )
        self.program = program
        self.path = path
        self.home = state_folder() / sha256(os.fsencode(path)).hexdigest()[:20]
        self.locks: list[int] = []  # handles that git is to inherit
        self.kill_note = self.home / "working"
        self._git = self.home / "git"
        self._log = self.home / "log"
        self._modes: dict[str, Modes] = {"": {}}
        self._answers = _Answers()
        self._environment = without_git_variables() | {
            "GIT_DIR": str(self._git),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
            "HOME": str(self.home),
            "XDG_CONFIG_HOME": str(self.home),
            "LC_ALL": "C",
        }

    def create(self) -> None:
        """Make the store unless it exists. `HEAD` comes last, so that a kill leaves no half."""
        if (self._git / "HEAD").exists():
            return
        for name in ("objects", "refs", "info"):
            (self._git / name).mkdir(parents=True, exist_ok=True)
        (self._git / "config").write_text(_CONFIG)
        (self._git / "info" / "attributes").write_text(_ATTRIBUTES)
        (self._git / "HEAD.new").write_text("ref: refs/heads/none\n")
        (self._git / "HEAD.new").replace(self._git / "HEAD")

    def git(
        self,
        *arguments: str,
        given: bytes = b"",
        index: Path | None = None,
        folder: Path | None = None,
        may_fail: bool = False,
    ) -> bytes:
        """Run git on the store, and return what it prints. With `may_fail`, a failure gives b""."""
        environment = dict(self._environment)
        if index is not None:
            environment["GIT_INDEX_FILE"] = str(index)
        if folder is not None:
            environment["GIT_WORK_TREE"] = str(folder)
        ran = subprocess.run(
            [self.program, *arguments],
            input=given,
            capture_output=True,
            cwd=folder or self.home,
            env=environment,
            pass_fds=self.locks,
            start_new_session=True,  # so that Ctrl-C at a terminal cannot cut a checkout in half
        )
        if ran.returncode == 0:
            return ran.stdout
        if may_fail:
            return b""
        said = ran.stderr.decode(errors="replace").strip()[-500:]
        raise self.failure(said or f"git ended with status {ran.returncode}")

    @staticmethod
    def is_out_of_space(cause: object) -> bool:
        return any(words in str(cause) for words in ("No space left", "quota", "diskspace"))

    def failure(self, cause: object) -> WorkspaceError:
        is_full = self.is_out_of_space(cause)
        advice = "The disk is full: free some space, and call again. " if is_full else ""
        return WorkspaceError(
            f"The files of {str(self.path)!r} could not be saved or put back ({cause}). {advice}"
            f"Nothing is overwritten before it is saved. `loopwright snapshots {self.path}` lists "
            f"the saved versions, which are in {self.home}."
        )

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.failure(error) from error

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        with TemporaryDirectory(dir=self.home, prefix="scratch-") as name:
            yield Path(name)

    # Reading

    def _ask(self, *question: str) -> bytes:
        """Like `git`, for a question about objects."""
        if (answer := self._answers.get(question)) is None:
            answer = self.git(*question)
            self._answers.add(question, answer)
        return answer

    def has(self, snapshot: Snapshot) -> bool:
        """Say whether a snapshot can be listed. A pack may have brought only a part of it."""
        try:
            self._ask("ls-tree", "-r", "-d", snapshot.tree)
            self.modes(snapshot)
        except WorkspaceError:
            return False
        return True

    def paths(self, snapshot: Snapshot) -> list[str]:
        return split(self._ask("ls-tree", "-r", "-z", "--name-only", snapshot.tree))

    def modes(self, snapshot: Snapshot) -> Modes:
        if snapshot.modes not in self._modes:
            self._modes[snapshot.modes] = json.loads(self.git("cat-file", "blob", snapshot.modes))
        return self._modes[snapshot.modes]

    def snapshot(self, tree: str, modes: Modes) -> Snapshot:
        """Return the snapshot that is made of a tree and these modes."""
        for name, known in list(self._modes.items()):
            if known == modes:
                return Snapshot(tree, name)
        name = self._add_blob(json.dumps(modes, sort_keys=True).encode())
        self._modes[name] = dict(modes)
        return Snapshot(tree, name)

    def _add_blob(self, content: bytes) -> str:
        return self.git("hash-object", "-w", "--stdin", given=content).decode().strip()

    def differences(self, old: Snapshot, new: Snapshot) -> dict[str, Difference]:
        return {path: each for path, each in self._compare(old, new) if not each.is_folder}

    def _compare(self, old: Snapshot, new: Snapshot) -> Iterator[tuple[str, Difference]]:
        """Yield the files and the folders that differ."""
        if old.tree == new.tree:
            return
        backwards = self._answers.get((*_COMPARE, new.tree, old.tree))  # as for a rollback
        fields = split(backwards or self._ask(*_COMPARE, old.tree, new.tree))
        for line, path in zip(fields[::2], fields[1::2], strict=True):
            old_mode, new_mode, old_name, new_name, _ = line[1:].split()
            if backwards:
                yield path, Difference(new_mode, old_mode, new_name, old_name)
            else:
                yield path, Difference(old_mode, new_mode, old_name, new_name)

    def changed_paths(self, old: Snapshot, new: Snapshot) -> list[str]:
        """Return the files whose content or mode differs."""
        return sorted(path for path in self.changed_entries(old, new) if not path.endswith("/"))

    def changed_entries(self, old: Snapshot, new: Snapshot) -> set[str]:
        """Like `changed_paths`, with the folders that are empty or have an unusual mode."""
        return _changed_keys(self.modes(old), self.modes(new)) | self.differences(old, new).keys()

    def changes(self, old: Snapshot, new: Snapshot) -> FileChanges:
        diff = ""
        if old.tree != new.tree:  # one process gives the list of files too
            listing, _, patch = self._ask(*_COMPARE, "-p", old.tree, new.tree).partition(b"\0\0")
            self._answers.add((*_COMPARE, old.tree, new.tree), listing + b"\0")
            diff = patch.decode(errors="replace")
        files = tuple(self.changed_paths(old, new))
        if len(diff) > _LONGEST_DIFF:
            diff = diff[:_LONGEST_DIFF].rpartition("\n")[0] + "\n[The rest is cut.]\n"
        return FileChanges(files, diff, new.id, old.id)

    def diff_of(self, path: str, old: bytes, new: bytes) -> str:
        """Return the diff between two contents of one file."""
        diff = self.git("diff", "--text", self._add_blob(old), self._add_blob(new))
        hunks = diff[diff.find(b"\n@@") :].decode(errors="replace").removesuffix("\n")
        return f"--- a/{path}\n+++ b/{path}{hunks}"

    # Merging

    def apply(
        self, old: Snapshot, new: Snapshot, onto: Snapshot, *, only: Container[str] | None = None
    ) -> Snapshot:
        """Return `onto` with the files that changed from `old` to `new`, or `only` some."""
        if old == new:
            return onto
        if only is None and onto in (old, new):
            return new
        wanted = self.differences(old, new)
        changed_modes = _changed_keys(self.modes(old), self.modes(new))
        if only is not None:
            wanted = {path: each for path, each in wanted.items() if path in only}
            changed_modes = {path for path in changed_modes if path in only}
        return self._with(onto, wanted, new, changed_modes)

    def merge(self, old: Snapshot, new: Snapshot, onto: Snapshot) -> tuple[Snapshot, set[str]]:
        """Like `apply`, but line by line. Return the paths that clash too: `new` wins those."""
        if old == new or onto in (old, new):
            return self.apply(old, new, onto), set()
        changed_modes = _changed_keys(self.modes(old), self.modes(new))
        wanted, clashes = self._merged(self.differences(old, new), self.differences(old, onto))
        theirs = _changed_keys(self.modes(old), self.modes(onto))
        clashes |= changed_modes & theirs & _changed_keys(self.modes(new), self.modes(onto))
        return self._with(onto, wanted, new, changed_modes), clashes

    def _with(
        self, onto: Snapshot, wanted: dict[str, Difference], new: Snapshot, changed_modes: set[str]
    ) -> Snapshot:
        if not (wanted or changed_modes):
            return onto
        modes = dict(self.modes(onto))
        for path in changed_modes:
            modes.pop(path, None)
            if path in self.modes(new):
                modes[path] = self.modes(new)[path]
        lines = (f"{each.new_mode} {each.new}\t{path}" for path, each in wanted.items())
        with self.scratch() as scratch:
            index = scratch / "index"
            self.git("read-tree", onto.tree, index=index)
            self.git("update-index", "-z", "--index-info", given=joined(lines), index=index)
            tree = self.git("write-tree", index=index).decode().strip()
        return self.snapshot(tree, modes)

    def _merged(
        self, ours: dict[str, Difference], theirs: dict[str, Difference]
    ) -> tuple[dict[str, Difference], set[str]]:
        """Return our differences, with theirs merged into them, and the paths where that fails."""
        merged = dict(ours)
        clashes = set()
        for path in ours.keys() & theirs.keys():
            if ours[path] == theirs[path]:
                continue
            if (both := self._merged_file(ours[path], theirs[path])) is None:
                clashes.add(path)
            else:
                merged[path] = both
        # One side has a file where the other has a folder.
        files = {path for path, each in (theirs | ours).items() if not each.is_removal}
        clashes |= files & {parent for path in files for parent in parents_of(path)}
        return merged, clashes

    def _merged_file(self, ours: Difference, theirs: Difference) -> Difference | None:
        modes = (ours.old_mode, ours.new_mode, theirs.new_mode)
        if not all(mode.startswith("100") for mode in modes):  # added, removed or a link
            return None
        mode = theirs.new_mode if ours.new_mode == ours.old_mode else ours.new_mode
        if ours.old in (ours.new, theirs.new):  # one side changed only the mode
            return ours._replace(
                new_mode=mode, new=theirs.new if ours.old == ours.new else ours.new
            )
        with self.scratch() as scratch:
            names = [ours.new, ours.old, theirs.new]
            for name in names:
                (scratch / name).write_bytes(self.git("cat-file", "blob", name))
            content = self.git("merge-file", "-p", *names, folder=scratch, may_fail=True)
        return ours._replace(new_mode=mode, new=self._add_blob(content)) if content else None

    # Moving between stores

    def pack(self, old: Snapshot, new: Snapshot) -> bytes:
        """Return what a store needs to apply the changes from `old` to `new`."""
        names = {*old, *new} - {""}
        for _, each in self._compare(old, new):
            if not each.is_removal:
                names.add(each.new)
            if each.old_mode == _FOLDER:
                names.add(each.old)
        return self.git("pack-objects", "--stdout", "-q", given="\n".join(names).encode() + b"\n")

    def pack_all(self, base: Snapshot, snapshots: Iterable[Snapshot]) -> bytes:
        """Return what a store that has `base` needs to have all these."""
        names = sorted({name for snapshot in snapshots for name in snapshot if name})
        given = "".join(f"{name}\n" for name in [*names, f"^{base.tree}"]).encode()
        return self.git("pack-objects", "--stdout", "-q", "--revs", given=given)

    def unpack(self, pack: bytes) -> None:
        self.git("unpack-objects", "-q", given=pack)

    # Keeping and clearing

    def keep(self, snapshot: Snapshot, why: str) -> None:
        """Put a snapshot in the log, which keeps it for `KEPT_DAYS`."""
        with self._log.open("a") as log:
            log.write(f"{time.time():.3f} {snapshot.id} {why}\n")

    def last_ignored(self) -> list[str]:
        """Return the rules of the latest call, which cover a store that it had in the folder."""
        rules = self.home / "ignored"
        return os.fsdecode(rules.read_bytes()).split("\n")[:-1] if rules.exists() else []

    def log(self) -> list[LogLine]:
        lines = self._log.read_text().splitlines() if self._log.exists() else []
        fields = (line.split(" ", 2) for line in lines)
        whole = (each for each in fields if len(each) == 3)  # a full disk may have cut one
        return [LogLine(float(at), Snapshot.parse(name), why) for at, name, why in whole]

    def clear_old(self) -> None:
        """Drop the snapshots that are no longer in the log. Nobody may be using the store."""
        log = self.log()
        since = time.time() - KEPT_DAYS * DAY
        if not log or log[0].at >= since - DAY:  # so that it is done at most once a day
            return
        kept = [line for line in log if line.at >= since]
        names = sorted({name for line in kept for name in line.snapshot if name})
        (self._git / "packed-refs").write_text("".join(f"{n} refs/kept/{n}\n" for n in names))
        (self.home / "index").unlink(missing_ok=True)  # it may name objects that are about to go
        shorter = self.home / "log.new"
        shorter.write_text("".join(f"{at:.3f} {each.id} {why}\n" for at, each, why in kept))
        shorter.replace(self._log)
        self.git("gc", "--quiet", "--prune=now")


def parents_of(path: str) -> Iterator[str]:
    """Yield the folders that a relative path is in, the innermost first."""
    while path := path.rpartition("/")[0]:
        yield path


def _changed_keys(old: Modes, new: Modes) -> set[str]:
    return {path for path, _ in old.items() ^ new.items()}
