"""The files as one line of work sees them.

Its draft is a snapshot. A rollback, a merge or a replayed step only changes which one, and the
folder is made to match when code is about to use it. So a replay writes no files, and a branch
that only asks a model has no copy.
"""

from __future__ import annotations

import os
import shutil
from base64 import b64decode
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from threading import Event, RLock, Semaphore
from typing import Any

from ..kernel.call import Call
from ..values.changes import FileChanges, some_of
from ..values.errors import WorkspaceError
from ..values.span import Role
from . import files_of
from .commands import Command, Stop, off_loop, stoppable
from .folder import Folder
from .others import OthersWork, Writes
from .settings import Workspace
from .snapshots import AFTER_A_STEP, Snapshot, SnapshotStore, pack_to_json

_SETUP_SECONDS = 1800
_copying = Semaphore(os.cpu_count() or 1)


@dataclass(frozen=True, slots=True)
class Edit:
    """What one step did to the files. `number` orders the steps that share a folder."""

    number: int
    old: Snapshot
    new: Snapshot
    pack: bytes = b""  # the objects that another store would lack


@dataclass(slots=True)
class Project:
    """What all the lines of work beneath one `workspace=` share."""

    workspace: Workspace
    store: SnapshotStore
    base: Snapshot  # what changes are measured from
    ignored: list[str]
    copies: Path
    others: OthersWork  # what they have done in `top`
    top: Folder | None = None  # the user's own folder, unless the call works in a copy
    journal: object = None  # of the stored run whose own `changes` these are
    # What each call that starts only once has done, for the other attempts that share its start.
    once: dict[Any, Edit | None] = field(default_factory=dict)
    # Awaited when a call begins or ends, so that a kill finds what an abort would leave.
    note_progress: Callable[[], Awaitable[None]] | None = None
    judges_of_files: set[str] = field(default_factory=set)  # the names of those that have looked
    judges_writes: Writes = field(default_factory=Writes)  # what their commands are known to write


@dataclass(slots=True, eq=False)
class Use:
    """A step whose code is running in the folder.

    Attributes:
        start: The files when it began.
        writes: What it may have written.
        judges: The names of the judges that it is, or is beneath. A judge needs the path to write.
        has_looked: Whether it has asked for the folder in any way.
        has_path: Whether code that does not tell of its writes has taken the folder's path.
        work_so_far: The files as the latest agent that it has called left them, if it has.
        is_alone: Whether no other step has written there meanwhile, except those that it called.
        rerun: For a judge's command, what the clean-up after a kill needs to run it again.
    """

    call: Call
    start: Snapshot
    writes: Writes
    judges: list[str]
    has_looked: bool = False
    has_path: bool = False
    work_so_far: Snapshot | None = None
    is_alone: bool = True
    rerun: dict[str, Any] | None = None


class WorkingTree:
    """One line of work's draft, and its folder. Methods that are not async may block.

    Attributes:
        draft: The files, as far as they have been looked at. `current` looks first.
        uses: The steps that are running in the folder.
        kept: For a flow that has said what an interruption would leave, the files at that time.
        running: The calls in progress, the outermost first, and the files when each began.
        seen: What the folder held when its changes were last accounted for.
        fallback: The files that an abort would leave, as `update_fallback` last found.
        on_change: Called when the folder, or what may be written there, is about to differ.
    """

    def __init__(self, project: Project, draft: Snapshot, folder: Folder | None = None) -> None:
        self.project = project
        self.draft = self.fallback = draft
        self.seen = draft if folder is None else folder.snapshot
        self.uses: list[Use] = []
        self.kept: dict[Call, Snapshot] = {}
        self.running: dict[Call, Snapshot] = {}
        self.on_change: Callable[[], None] = lambda: None
        self.has_been_used = False
        self._folder = folder
        self._is_copy = folder is None
        self._unseen: list[Use] = []  # the steps that have been in the folder since the last look
        self._own_writes = Writes()  # of a checkout, and of code that is no step
        self._laid_over: tuple[Snapshot, Snapshot] | None = None  # a draft, and it with others'
        self._is_exposed = False  # whether such code has taken the path since the last look
        self._is_closed = False
        self._lock = RLock()
        self._edits = 0
        self._replayed: deque[Edit] = deque(maxlen=100)
        self._changes: FileChanges | None = None

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock, self.project.store.explaining():
            yield

    # The draft

    @property
    def may_have_changed(self) -> bool:
        return self._is_exposed or bool(self.uses)

    def look(self) -> Snapshot:
        """Take into the draft whatever has been written in the folder."""
        with self._working():
            self._is_exposed = False
            if self._folder is not None:
                self._look_in(self._folder)
            return self.draft

    def _look_in(self, folder: Folder) -> None:
        # A step may enter at any moment, on the event loop.
        have_left = [use for use in self._unseen if use not in self.uses]
        found = folder.look()
        if found != self.seen:
            self._account_for(self.seen, found)
        self.seen = found
        for use in have_left:
            self._unseen.remove(use)
        self.on_change()

    def peek(self) -> tuple[Snapshot, Snapshot]:
        """Return what the folder held and what it holds, without deciding who has changed it."""
        with self._working():
            assert self._folder is not None
            return self.seen, self._folder.look()

    def unseen_writes(self) -> Writes:
        """Return what the call may have written since the last look."""
        return Writes.of_all([self._own_writes, *(use.writes for use in self._unseen)])

    def _account_for(self, seen: Snapshot, found: Snapshot) -> None:
        """Put the call's own changes in the draft, and keep the rest apart."""
        store = self.project.store
        others = self.project.others
        if self._is_copy:
            self.draft = store.apply(seen, found, self.draft)
            return
        writes = self.unseen_writes()
        changed = store.changed_entries(seen, found)
        own = changed if writes.anything else writes.among(store, seen, found)
        if in_doubt := own - writes.paths:
            others.doubt(in_doubt)
            store.keep(found, AFTER_A_STEP)
        if own != changed:
            theirs = store.apply(seen, found, seen, only=changed - own) if own else found
            others.add(seen, theirs)
            self._laid_over = None
            seen = theirs
        if others.edits:  # the step has worked on their lines too, which are not the draft's
            self.draft, _ = store.merge(seen, found, self.draft)
        else:
            self.draft = store.apply(seen, found, self.draft)

    def edit_since(self, old: Snapshot) -> Edit | None:
        """Look, and number what is new in the same moment, so that numbers are in its order."""
        with self._lock:
            if (new := self.look()) == old:
                return None
            self._edits += 1
            return Edit(self._edits, old, new)

    def current(self) -> Snapshot:
        return self.look() if self.may_have_changed else self.draft

    async def settled(self) -> Snapshot:
        """Like `current`, without holding up the event loop."""
        return await off_loop(self.look) if self.may_have_changed else self.draft

    def changes(self) -> FileChanges:
        with self._working():
            draft = self.current()
            if self._changes is None or self._changes.snapshot != draft.id:
                self._changes = self.project.store.changes(self.project.base, draft)
            return self._changes

    def record(self, why: str) -> FileChanges:
        """Return the changes so far, and keep their snapshot."""
        with self._working():
            changes = self.changes()
            self.keep(why)
            return changes

    def keep(self, why: str) -> None:
        with self._working():
            self.project.store.keep(self.draft, why)

    def broken_protection(self) -> list[str]:
        """Return the protected paths that the draft has changed."""
        workspace = self.project.workspace
        return list(filter(workspace.protects, self.changes().files)) if workspace.protect else []

    def go_to(self, snapshot: Snapshot) -> None:
        """Make this the draft, and keep the one that it displaces."""
        with self._working():
            if self.current() != snapshot:
                self.project.store.keep(self.draft, "rolled back")
                self.draft = snapshot
                self._replayed.clear()
            if self.uses:  # their code has the path already
                self.prepare()

    async def undo(self, snapshot: Snapshot) -> None:
        """Like `go_to`, without holding up the event loop."""
        if self.may_have_changed or self.draft != snapshot:
            await off_loop(lambda: self.go_to(snapshot))

    def note_kept(self, call: Call) -> None:
        self.kept[call] = self.current()

    def update_fallback(self) -> None:
        """Work out what an abort would leave. Each call overrules those beneath it."""
        starts = {use.call: use.work_so_far or use.start for use in self.uses}
        for call, start in self.running.items():
            if call.span.role is Role.JUDGE:
                self.fallback = start
            elif left := self.kept.get(call) or starts.get(call) or _left_by_loop(call):
                self.fallback = left
            else:
                continue
            return
        self.fallback = self.draft

    def bring_back(self, changes: FileChanges | None) -> None:
        if changes is not None:
            self.go_to(Snapshot.parse(changes.snapshot))

    def set_aside(self, changes: FileChanges) -> None:
        """Like `bring_back`, for work that has not lost by its score, so the result tells of it."""
        with self._working():
            left = self.current()
            self.bring_back(changes)
            if paths := self.project.store.changed_paths(self.draft, left):
                self.project.others.note_displaced(left, paths)

    @asynccontextmanager
    async def showing(self, changes: FileChanges) -> AsyncIterator[None]:
        """Make these files the draft for the length of a block."""
        draft = await self.settled()
        await self.undo(Snapshot.parse(changes.snapshot))
        try:
            yield
        finally:
            await self.undo(draft)

    def replay(self, edit: Edit, *, merge: bool) -> None:
        """Apply what a step did in an earlier run or, with `merge`, in another attempt."""
        store = self.project.store
        with self._working():
            self._edits = max(self._edits, edit.number)
            if edit.pack:
                store.unpack(edit.pack)
            elif not store.has(edit.new):
                raise WorkspaceError(
                    "A step of this run wrote too much to keep in its journal, and its snapshot "
                    f"is not in {store.home}. Resume the run in the folder where it began."
                )
            self.current()
            if merge:
                self.merge([edit])
                return
            # The tools of one reply are replayed in any order, but the last write must win.
            later = [each for each in self._replayed if each.number > edit.number]
            for each in [edit, *sorted(later, key=lambda each: each.number)]:
                self.draft = store.apply(each.old, each.new, self.draft)
            self._replayed.append(edit)

    def merge(self, edits: Sequence[Edit], *, may_skip: bool = False) -> None:
        """Apply all these changes, or none if they clash. `may_skip` leaves out only those."""
        store = self.project.store
        with self._working():
            merged = self.current()
            for edit in edits:
                both, clashes = store.merge(edit.old, edit.new, merged)
                if not clashes:
                    merged = both
                elif not may_skip:
                    raise WorkspaceError(
                        f"Parallel branches changed {some_of(sorted(clashes))} in different ways, "
                        "so none of their changes was applied. Give them different files, run "
                        "them in sequence, or pick one with BestOf. "
                        f"`loopwright snapshots {store.path}` lists each one's files."
                    )
            self.draft = merged
            self._replayed.clear()
            self.kept.clear()  # what they stood for has been added to

    # A loop's checkpoint, which stands for the edits of the steps that a resume then skips

    async def save(self, cycles: Iterable[FileChanges | None]) -> dict[str, Any] | None:
        """Return the draft and these cycles' files as plain data, unless they are too large."""
        project = self.project
        draft = await self.settled()
        snapshots = [draft, *(Snapshot.parse(each.snapshot) for each in cycles if each is not None)]
        pack = pack_to_json(await off_loop(lambda: project.store.pack_all(project.base, snapshots)))
        return {"draft": draft.id, "edits": self._edits, "pack": pack} if pack else None

    async def load(self, saved: dict[str, Any]) -> None:
        await off_loop(lambda: self.project.store.unpack(b64decode(saved["pack"])))
        self._edits = max(self._edits, saved["edits"])
        await self.undo(Snapshot.parse(saved["draft"]))

    # The folder

    @property
    def is_ready(self) -> bool:
        if self._folder is None:
            return False
        if self._is_copy or not self.project.others.edits:
            return self._folder.snapshot == self.draft
        return self._laid_over == (self.draft, self._folder.snapshot)

    def prepare(self, stop: Stop | None = None) -> Folder:
        """Return the folder, holding the draft."""
        with self._working():
            if self._is_closed:
                raise WorkspaceError("The call or branch that had this workspace has ended.")
            self.has_been_used = True
            if self._folder is None:
                self._folder = self._make_copy(stop or Event())
                self.seen = self._folder.snapshot
            elif not self.is_ready:
                self._check_out(self._folder)
            return self._folder

    def _check_out(self, folder: Folder) -> None:
        self.look()  # someone may have written meanwhile, and nothing unsaved is overwritten
        if self._is_copy:
            if self.draft != self.seen:
                folder.check_out(self.draft)
                self.seen = folder.snapshot
            return
        others = self.project.others
        wanted, clashes = others.laid_over(self.draft)
        if wanted != self.seen:
            changed = self.project.store.changed_entries(self.seen, wanted)
            others.note_replacement(self.seen, (each for each in changed if each[-1] != "/"))
            self._own_writes.paths = changed
            self.on_change()
            folder.check_out(wanted)
            self.seen = folder.snapshot
            self._own_writes.paths = set()
            self.on_change()
        if clashes:
            raise others.clash(self.draft, clashes)
        self._laid_over = self.draft, wanted

    def path(self, *, is_tame: bool = False) -> Path:
        """Return the folder's path. Unless the code `is_tame`, it may write anything, any time."""
        if self.uses and self._folder is not None and self.is_ready:
            path = self._folder.path
        else:
            path = self.prepare().path
        if not is_tame:
            for use in list(self.uses):
                use.has_looked = use.has_path = use.writes.anything = True
            if not self.uses:
                self._is_exposed = self._own_writes.anything = True
            self.on_change()
        return path

    async def enter(self, call: Call) -> Use:
        """Get the folder ready for a step's code."""
        if not (self._is_copy or any(use.writes.anything for use in self.uses)):
            await off_loop(self.look)  # so that the step is not taken to have made others' edits
        if not self.is_ready:
            await stoppable(self.prepare)
        self.has_been_used = True
        above = list(call.lineage())
        judges = self.judges_above(call)
        use = Use(call, self.draft, Writes(anything=not judges), judges)
        for other in self.uses:
            if other.call not in above:
                other.is_alone = use.is_alone = False
        self.uses.append(use)
        self._unseen.append(use)
        self.on_change()
        return use

    def judges_above(self, call: Call) -> list[str]:
        """Return the names of the judges in this workspace that a call is, or is beneath."""
        judges = (each for each in call.lineage() if each.span.role is Role.JUDGE)
        return [
            judge.agent.name
            for judge in judges
            if (files := files_of(judge)) is not None and files.project is self.project
        ]

    def use_by(self, call: Call | None) -> Use | None:
        return next((use for use in list(self.uses) if use.call is call), None)

    def declare(self, call: Call | None, *paths: str) -> None:
        """Note that a running step writes only the files that it names here, before it does."""
        if (use := self.use_by(call)) is not None:
            use.has_looked = True
            use.writes.anything = use.has_path
            use.writes.paths = use.writes.paths.union(paths)  # a look may be reading the old set
            self.on_change()

    def _make_copy(self, stop: Stop) -> Folder:
        project = self.project
        notes = Path(mkdtemp(dir=project.copies))
        path = notes / "copy" / (project.workspace.path.name or "root")
        path.mkdir(parents=True)
        folder = Folder(project.store, path, notes, project.ignored)
        with _copying:
            if stop.is_set():
                raise WorkspaceError("The branch was cancelled before its copy was made.")
            folder.fill(self.draft)
        if (setup := project.workspace.setup) is not None:
            ran = Command(setup, project.workspace.path, _SETUP_SECONDS).run(path, stop)
            if ran.status != 0:
                ending = "was stopped" if ran.status is None else f"ended with status {ran.status}"
                raise WorkspaceError(
                    f"The workspace's setup command {setup!r} {ending}:\n{ran.output[-2000:]}"
                )
            folder.disown_new_files()
            folder.look()
            folder.check_out(self.draft)
        return folder

    @property
    def is_users_folder(self) -> bool:
        return not self._is_copy

    @property
    def has_copy(self) -> bool:
        return self._is_copy and self._folder is not None

    def is_in(self, path: Path) -> bool:
        """Say whether a path is the workspace's own folder, or this copy of it."""
        return path in (self.project.workspace.path, self._folder and self._folder.path)

    def close(self) -> None:
        """Take a last look, and remove the copy."""
        with self._working():
            try:
                self.current()
            finally:
                self._is_closed = True
                if self._is_copy and self._folder is not None:
                    remove_tree(self._folder.path.parent.parent)
                self._folder = None


def _left_by_loop(call: Call) -> Snapshot | None:
    for loop in reversed(call.loops):
        if (changes := loop.files_to_leave()) is not None:
            return Snapshot.parse(changes.snapshot)
    return None


def remove_tree(path: Path) -> None:
    """Remove a folder of ours, in which a step may have made others read-only."""
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        for parent, folders, _ in os.walk(path):
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink():
                    folder.chmod(0o700)
        shutil.rmtree(path, ignore_errors=True)
