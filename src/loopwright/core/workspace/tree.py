"""The files as one line of work sees them.

Its draft is a snapshot. A rollback, a merge or a replayed step only changes which one, and the
folder is made to match when code is about to use it. So a replay writes no files, and a branch
that only asks a model has no copy.

What changes in the user's folder while no step is at work there is someone else's. It stays out of
the draft, and is laid over every draft that the folder is given.
"""

from __future__ import annotations

import os
import shutil
from base64 import b64decode
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import mkdtemp
from threading import Event, RLock, Semaphore
from typing import Any

from ..kernel.call import Call
from ..values.changes import FileChanges
from ..values.errors import WorkspaceError
from .commands import environment_for, off_loop, run_command, stoppable
from .folder import Folder
from .settings import Workspace
from .snapshots import Clash, Snapshot, SnapshotStore, pack_to_json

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
    top: Folder | None = None  # the user's own folder, unless the call works in a copy
    # What each call that starts only once has done, for the other attempts that share its start.
    once: dict[Any, Edit | None] = field(default_factory=dict)
    outside_edits: list[Edit] = field(default_factory=list)  # what others have done in `top`
    outside_log: Path | None = None  # where a stored run lists them, for its resume

    def add_outside_edit(self, old: Snapshot, new: Snapshot) -> None:
        self.store.keep(old, "before someone's edit")
        self.store.keep(new, "someone's edit")
        self.outside_edits.append(Edit(0, old, new))
        if self.outside_log is not None:
            with self.outside_log.open("a") as log:
                log.write(f"{old.id} {new.id}\n")

    def load_outside_edits(self) -> None:
        if self.outside_log is None or not self.outside_log.exists():
            return
        for line in self.outside_log.read_text().splitlines():
            pair = [Snapshot.parse(name) for name in line.split()]
            if len(pair) == 2 and all(map(self.store.has, pair)):
                self.outside_edits.append(Edit(0, pair[0], pair[1]))

    def with_outside_edits(self, draft: Snapshot) -> Snapshot:
        """Return what the user's folder holds for a draft, which wins where the two clash."""
        for edit in self.outside_edits:
            draft = self.store.apply(edit.old, edit.new, draft, merge=True, gives_way=True)
        return draft


@dataclass(slots=True, eq=False)
class Use:
    """A step whose code is running in the folder.

    Attributes:
        work_so_far: The files as the latest agent that it has called left them, if it has.
        is_alone: Whether no other step has written there meanwhile, except those that it called.
    """

    call: Call
    work_so_far: Snapshot | None = None
    is_alone: bool = True


class WorkingTree:
    """One line of work's draft, and its folder. Methods that are not async may block.

    Attributes:
        draft: The files, as far as they have been looked at. `current` looks first.
        uses: The steps that are running in the folder.
        kept: For a flow that has said what an interruption would leave, the files at that time.
        knows_its_writers: Whether the call's own code can write only while it is among `uses`.
    """

    def __init__(self, project: Project, draft: Snapshot, folder: Folder | None = None) -> None:
        self.project = project
        self.draft = draft
        self.uses: list[Use] = []
        self.kept: dict[Call, Snapshot] = {}
        self.has_been_used = False
        self._folder = folder
        self._is_copy = folder is None
        self.knows_its_writers = not self._is_copy
        self._entered = 0  # how many steps have used the folder
        self._accounted_for = 0  # how many of them had left it before a look
        self._laid_over: tuple[Snapshot, Snapshot] | None = None  # a draft, and it with others'
        self._is_exposed = False  # whether code that is no step has been given the path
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
        entered = self._entered  # a step may enter at any moment, on the event loop
        is_idle = not self.uses
        seen = folder.snapshot
        found = folder.look()
        if not self.knows_its_writers or self._accounted_for != self._entered:
            self.draft = self.project.store.apply(seen, found, self.draft, merge=False)
        elif found != seen:
            self.project.add_outside_edit(seen, found)
            self._laid_over = None
        if is_idle:
            self._accounted_for = entered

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
            self.project.store.keep(self.draft, why)
            return changes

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

    def bring_back(self, changes: FileChanges | None) -> None:
        if changes is not None:
            self.go_to(Snapshot.parse(changes.snapshot))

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
                self.draft = store.apply(each.old, each.new, self.draft, merge=False)
            self._replayed.append(edit)

    def merge(self, edits: Sequence[Edit], *, may_skip: bool = False) -> None:
        """Apply all these changes, or none if they clash. `may_skip` leaves out only those."""
        store = self.project.store
        with self._working():
            merged = self.current()
            for edit in edits:
                try:
                    merged = store.apply(edit.old, edit.new, merged, merge=True)
                except Clash as clash:
                    if not may_skip:
                        raise WorkspaceError(
                            f"Parallel branches {clash}, so none of their changes was applied. "
                            "Give them different files, run them in sequence, or pick one with "
                            f"BestOf. `loopwright snapshots {store.path}` lists each one's files."
                        ) from None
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
        if self._is_copy or not self.project.outside_edits:
            return self._folder.snapshot == self.draft
        return self._laid_over == (self.draft, self._folder.snapshot)

    def prepare(self, stop: Event | None = None) -> Folder:
        """Return the folder, holding the draft."""
        with self._working():
            if self._is_closed:
                raise WorkspaceError("The call or branch that had this workspace has ended.")
            self.has_been_used = True
            if self._folder is None:
                self._folder = self._make_copy(stop or Event())
            elif not self.is_ready:
                self._check_out(self._folder)
            return self._folder

    def _check_out(self, folder: Folder) -> None:
        self.look()  # someone may have written meanwhile, and nothing unsaved is overwritten
        wanted = self.draft if self._is_copy else self.project.with_outside_edits(self.draft)
        self._laid_over = self.draft, wanted
        if wanted == folder.snapshot:
            return
        if not self._is_copy:
            self.project.store.keep(folder.snapshot, "replaced")
        folder.check_out(wanted)

    def path(self, *, is_tame: bool = False) -> Path:
        """Return the folder's path. Unless the code `is_tame`, it may write outside a step."""
        if self.uses and self._folder is not None and self.is_ready:
            return self._folder.path
        with self._lock:
            path = self.prepare().path
            if not is_tame:
                self._is_exposed = True
                self.knows_its_writers = False
            return path

    async def enter(self, call: Call) -> Use:
        """Get the folder ready for a step's code."""
        if self.knows_its_writers and not self.uses:
            await off_loop(self.look)  # so that the step is not taken to have made others' edits
        if not self.is_ready:
            await stoppable(self.prepare)
        self.has_been_used = True
        use = Use(call)
        above = list(call.lineage()) if self.uses else []
        for other in self.uses:
            if other.call not in above:
                other.is_alone = use.is_alone = False
        self.uses.append(use)
        self._entered += 1
        return use

    def _make_copy(self, stop: Event) -> Folder:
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
            environment = environment_for(path, project.workspace.path, {})
            ran = run_command(setup, path, environment, _SETUP_SECONDS, stop)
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


class FileFork:
    """The files as the `Forkable` state of `layers/forks.py`.

    An attempt works in the same folder, and remembers where it began. A branch has its own.
    """

    mixes_rivals = False

    def __init__(self, tree: WorkingTree) -> None:
        self.tree = tree
        self._start = tree.draft
        self._is_cut_short = False
        self._steps: list[Call] | None = None  # of an attempt

    def admit(self, call: Call) -> None:
        steps = self._steps
        if steps is not None and (not steps or steps[0].parent is call.parent):
            steps.append(call)

    async def attempt(self, *, undone_by_failure: bool) -> FileFork:
        await self.tree.settled()
        fork = FileFork(self.tree)
        fork._steps = []
        return fork

    async def keep(self) -> None:
        pass

    async def rewind(self) -> None:
        for step in self._steps or ():
            step.span.roll_back()
        await self.tree.undo(self._start)

    async def branch(self, *, fresh: bool) -> FileFork:
        return FileFork(WorkingTree(self.tree.project, await self.tree.settled()))

    async def end_branch(self, *, is_cut_short: bool) -> None:
        self._is_cut_short = is_cut_short
        if self.tree.has_copy or self.has_changes:
            await off_loop(self._close)

    def _close(self) -> None:
        self.tree.close()
        if self.has_changes:  # it may lose, or clash
            self.tree.record("a branch")

    @property
    def has_changes(self) -> bool:
        return self.tree.current() != self._start

    async def merge(self, branches: Sequence[FileFork]) -> None:
        # A clash must not take the place of the abort or the pause that has cut a branch short.
        may_skip = any(branch._is_cut_short for branch in branches)
        ordered = sorted(branches, key=lambda branch: branch._is_cut_short)
        edits = [Edit(0, each._start, each.tree.draft) for each in ordered if each.has_changes]
        if edits:
            await off_loop(lambda: self.tree.merge(edits, may_skip=may_skip))


def remove_tree(path: Path) -> None:
    """Remove a folder of ours, in which a step may have made others read-only."""
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        for parent, folders, _ in os.walk(path):
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink():
                    folder.chmod(0o700)
        shutil.rmtree(path, ignore_errors=True)
