"""The start and the end of a call that has `workspace=`.

A resume replays from the files that the run began with, so it is about to overwrite whatever the
folder holds now. That is right only if the run itself left those files. So a stored run records
how it left the folder, as does whoever cleans up after its kill.
"""

from __future__ import annotations

import os
from base64 import b64decode
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from ..journal.basics import STORE, recorded_ending
from ..journal.format.entries import HEADER, ROOT, Entry
from ..journal.record import CallRecord, record_of
from ..kernel.call import Call
from ..kernel.effects import AROUND_EFFECTS
from ..kernel.scope import Handler
from ..layers.cache import CACHE
from ..layers.forks import carry
from ..values.changes import Displaced, FileChanges, changes_to_json, some_of
from ..values.errors import RUN_ERRORS, Paused, ReplayError, WorkspaceError
from ..values.snapshot import fingerprint
from . import FILES, files_of
from .commands import off_loop, stoppable
from .folder import Folder
from .forks import FileFork
from .kills import (
    KillNote,
    clean_up_after_kill,
    clean_up_after_run,
    displaced_by_run,
    doubts_log,
    outside_log,
)
from .locks import open_store, take_turn
from .others import OthersWork, OutsideClash
from .settings import Workspace, copy_of_workspace, refuse_if_missing, refuse_mistyped_protection
from .snapshots import END, START, Snapshot, SnapshotStore, pack_to_json, state_folder
from .steps import perform_tracked, protection_complaint
from .tree import Project, WorkingTree

VERSION = 1
_BESIDE_A_DATABASE = ("-wal", "-shm", "-journal")


class CannotResume(WorkspaceError, ReplayError):
    """The folder does not fit the run. Like any `ReplayError`, it leaves the run as it was."""


def working_in(workspace: Workspace, proceed: Handler) -> Handler:
    """The layer round a call that was given a workspace."""

    async def run(call: Call) -> Any:
        outer = files_of(call)
        if outer is None or not outer.is_in(workspace.path):
            session = Session(workspace, call)
        elif workspace.copy:
            session = Session(await frozen(workspace, outer, ()), call)
        else:
            return await _within(outer, workspace, call, proceed)
        try:
            tree = await session.open()
            carry(call, FILES, FileFork(tree))
            AROUND_EFFECTS.set(call, perform_tracked)
            try:
                output = call.unwrap(await proceed(call))
            except BaseException as error:
                await session.close(tree, error)
                raise
            call.keep(output)
            await session.close(tree, None)
            return output
        finally:
            await off_loop(session.held.close)

    return run


async def _within(outer: WorkingTree, workspace: Workspace, call: Call, proceed: Handler) -> Any:
    """Run a call whose folder a call above it has. Waiting for a turn would never end."""
    settings = outer.project.workspace
    if not set(workspace.protect) <= set(settings.protect):
        raise WorkspaceError(
            f"{call.path!r} has other settings for a workspace that a call above it is working "
            "in. Give them to the outermost call. The calls beneath it need no workspace=."
        )
    try:
        return await proceed(call)
    finally:
        call.result.changes = await off_loop(outer.changes)


async def frozen(
    workspace: Workspace, outer: WorkingTree | None, own_data: Iterable[object]
) -> Workspace:
    """Return a workspace whose calls each begin with a copy of the files as they are now.

    `outer` is the tree in force, which may have this very folder.
    """

    def freeze(stop: Event) -> Workspace:
        if outer is not None and outer.is_in(workspace.path):
            project = outer.project
            now = outer.record(START).snapshot
            moved = copy_of_workspace(workspace, FileChanges((), "", now, now), project.ignored)
            moved.path = project.workspace.path
            return moved
        store = SnapshotStore(workspace.path)
        with holding_folder(store, stop, workspace.ignore, own_data) as folder:
            refuse_mistyped_protection(workspace)
            now = folder.snapshot.id
            store.keep(folder.snapshot, START)
            return copy_of_workspace(workspace, FileChanges((), "", now, now), folder.ignored)

    return workspace if workspace.start is not None else await stoppable(freeze)


@contextmanager
def holding_folder(
    store: SnapshotStore, stop: Event, ignore: Iterable[str] = (), own_data: Iterable[object] = ()
) -> Iterator[Folder]:
    """Wait for a turn on a folder, and yield it with its snapshot taken."""
    refuse_if_missing(store.path)
    with store.explaining(), ExitStack() as held:
        open_store(store, held, stop)
        take_turn(store, held, stop)
        clean_up_after_kill(store, OthersWork(store))
        folder = Folder(store, store.path, store.home, list(ignore))
        folder.scan(never=list(_own_files(store.path, own_data)))
        yield folder


def _own_files(top: Path, own_data: Iterable[object]) -> Iterator[str]:
    """Yield the paths in a folder of these stores, caches and files. No rollback may touch them."""
    places = [state_folder(), "/dev/fd/1", "/dev/fd/2", *own_data]  # as after `2> log.txt`
    places += [getattr(each, name, None) for each in places for name in ("path", "folder")]
    for path in (Path(each).resolve() for each in places if isinstance(each, str | os.PathLike)):
        if path == top:
            raise WorkspaceError(
                f"{str(path)!r} is both the workspace and a cache or the place for snapshots. "
                "Give that a folder of its own."
            )
        if path.is_relative_to(top):
            name = path.relative_to(top).as_posix()
            yield from (name + ending for ending in ("", *_BESIDE_A_DATABASE))


def refuse_data_in_draft(tree: WorkingTree, own_data: Iterable[object]) -> None:
    """Refuse a nested call's store or cache in the folder, whose snapshots already have it."""
    if (top := tree.project.top) is None:
        return
    for name in set(_own_files(top.path, own_data)) - set(_own_files(top.path, ())):
        if not (name.endswith(_BESIDE_A_DATABASE) or top.is_ignored(f"{name}/x")):
            raise WorkspaceError(
                f"The store or cache {name!r} is in the workspace, where a rollback would undo its "
                f"writes. Give it to the outermost call, or pass Workspace(ignore=['{name}*'])."
            )


async def clean_up_after(header: Entry) -> Displaced:
    path = Path(header["workspace"])
    run = _note_name(header["nonce"], f"{ROOT}:workspace")
    reported = header.get("changes", {}).get("snapshot", "")
    await off_loop(lambda: clean_up_after_run(path, run, reported))
    return await off_loop(lambda: displaced_by_run(path, run))


def _note_name(nonce: str, key: str) -> str:
    return f"run-{fingerprint([nonce, key])[:20]}"


class Session:
    """One call's hold on its workspace."""

    def __init__(self, workspace: Workspace, call: Call) -> None:
        self.held = ExitStack()
        self._workspace = workspace
        self._call = call
        self._store = SnapshotStore(workspace.path)
        self._record = record = record_of(call)
        self._key = "" if record is None else f"{record.key}:workspace"
        self._entry: dict[str, Any] | None = None
        self._note: Path | None = None
        self._folder: Folder | None = None
        self._left: Snapshot | None = None  # what an earlier run left
        self._others = OthersWork(self._store)
        self._never: list[str] = []  # the paths of the call's own data
        # Later steps of the run may have changed the folder, so a mere replay leaves it alone.
        self._is_past = record is not None and record.parent is not None and _has_ended(record)

    async def open(self) -> WorkingTree:
        record = self._record
        if record is None:
            return await stoppable(self._open)
        self._note = self._store.home / _note_name(record.journal.nonce, self._key)
        self._entry = await record.journal.find(self._key)
        if self._entry is not None:
            self._workspace = _as_it_began(self._workspace, self._entry)
        try:
            tree = await stoppable(self._open)
        except WorkspaceError as error:
            if self._entry is None:
                raise
            record.journal.fail(CannotResume(str(error)))
        project = tree.project
        if record.parent is None:
            project.journal = record.journal
        if self._entry is None:
            pack = await off_loop(lambda: self._store.pack(project.base, project.base))
            self._entry = {"state": "done", "version": VERSION, "base": project.base.id}
            self._entry |= {"ignored": project.ignored, "pack": pack_to_json(pack)}
            self._entry |= {"protect": self._workspace.protect, "copy": self._workspace.copy}
            record.announce()
            if record.parent is None:
                record.journal.header["workspace"] = str(self._workspace.path)
                self._report(FileChanges((), "", project.base.id, project.base.id))
            await record.journal.write(self._key, self._entry)
        return tree

    def _open(self, stop: Event) -> WorkingTree:
        workspace = self._workspace
        store = self._store
        others = self._others
        refuse_if_missing(workspace.path)
        with store.explaining():
            copies = open_store(store, self.held, stop)
            if workspace.start is not None:
                base, draft = self._start_from(workspace.start)
                project = Project(workspace, store, base, list(workspace.ignore), copies, others)
                return WorkingTree(project, draft)
            if self._entry is None:
                refuse_mistyped_protection(workspace)
            turn = self.held.enter_context(ExitStack())
            take_turn(store, turn, stop)
            clean_up_after_kill(store, others)
            folder = self._scan()
            base = draft = folder.snapshot
            if self._entry is not None:
                base = draft = self._take_up(self._entry, folder)
            store.keep(base, START)
            project = Project(workspace, store, base, folder.ignored, copies, others)
            if workspace.copy:
                turn.close()
                return WorkingTree(project, draft)
            self._folder = project.top = folder
            if self._note is not None:
                others.keep_doubts_in(doubts_log(self._note))
                others.log = outside_log(self._note)
                if self._is_without_others(folder.snapshot, base):
                    others.log.unlink(missing_ok=True)
                elif others.log.exists():
                    others.load(others.log.read_text().splitlines())
            if self._is_past:
                return WorkingTree(project, draft)
            return self._guarded_against_kills(WorkingTree(project, draft, folder))

    def _guarded_against_kills(self, tree: WorkingTree) -> WorkingTree:
        note = KillNote(self._store, self._note, self._never)
        self.held.enter_context(note.kept_current())

        def write() -> None:
            if tree.has_been_used:  # until then, as in a replay, the folder is as it should be
                with self._store.explaining():
                    note.write(tree)

        tree.on_change = write
        tree.project.note_progress = partial(self._note_progress, tree)
        return tree

    async def _note_progress(self, tree: WorkingTree) -> None:
        tree.update_fallback()
        tree.on_change()
        record = self._record
        if record is None or record.parent is not None or not tree.has_been_used:
            return
        fallback = tree.fallback
        if record.journal.header.get("changes", {}).get("snapshot") != fallback.id:
            changes = await off_loop(lambda: self._store.changes(tree.project.base, fallback))
            if fallback == tree.fallback:
                self._report(changes)

    def _report(self, changes: FileChanges) -> None:
        """Give a stored run the `changes` that it reports if it is killed."""
        record = self._record
        if record is not None and record.parent is None:
            header = record.journal.header
            if header.get("changes", {}).get("snapshot") != changes.snapshot:
                header["changes"] = changes_to_json(changes)
                record.journal.note(HEADER, header)

    def _scan(self) -> Folder:
        store = self._store
        entry = self._entry or {}
        if entry.get("version", VERSION) > VERSION:
            raise WorkspaceError("A later release recorded this run's files. Upgrade loopwright.")
        if entry.get("pack"):
            store.unpack(b64decode(entry["pack"]))
        noted = self._note.read_text() if self._note and self._note.exists() else entry.get("left")
        self._left = Snapshot.parse(noted) if noted else None
        # The run may have changed the rules, so go by what it ignored and by what it did not.
        ignored = [*self._workspace.ignore, *entry.get("ignored", ())]
        folder = Folder(store, store.path, store.home, ignored)
        call = self._call
        store_of_memory = getattr(call.options.get("memory"), "store", None)
        own_data = [STORE.of(call), CACHE.of(call), store_of_memory]
        self._never = list(_own_files(store.path, own_data))
        folder.scan(never=self._never)
        if self._left is not None and self._left != folder.snapshot and store.has(self._left):
            folder.add(store.paths(self._left))
        return folder

    def _start_from(self, changes: FileChanges) -> tuple[Snapshot, Snapshot]:
        base = Snapshot.parse(changes.base)
        draft = Snapshot.parse(changes.snapshot)
        if not (self._store.has(base) and self._store.has(draft)):
            raise WorkspaceError(f"The snapshot {draft.label} is no longer in {self._store.home}.")
        return base, draft

    def _take_up(self, entry: dict[str, Any], folder: Folder) -> Snapshot:
        """Return the files that the run began with, unless it must not go on in this folder."""
        store = self._store
        base = Snapshot.parse(entry["base"])
        if not store.has(base):
            raise WorkspaceError(
                f"{str(store.path)!r} does not hold the files that this run began with, and they "
                "are in no snapshot. Resume it in a fresh checkout of those files."
            )
        if self._workspace.copy or self._is_past:
            return base
        if self._is_complete and folder.snapshot.tree != base.tree:
            self._is_past = True  # it only gives its result, and what is there now is later work
        else:
            self._refuse_to_overwrite(folder.snapshot, base)
        return base

    @property
    def _is_complete(self) -> bool:
        """Whether the run has finished, and has nothing left to do."""
        record = self._record
        if record is None or record.journal.retry_failed or not _has_ended(record):
            return False
        ending = recorded_ending(self._call)
        is_finished = record.journal.lease.before.status == "finished"
        return is_finished and (ending is None or ending.completed)

    def _is_without_others(self, found: Snapshot, base: Snapshot) -> bool:
        """Say whether the folder is a fresh checkout, or holds the run's bare draft."""
        return found.tree == base.tree or found.id == (self._entry or {}).get("left")

    def _refuse_to_overwrite(self, found: Snapshot, base: Snapshot) -> None:
        store = self._store
        if self._is_without_others(found, base):
            return
        left = self._left if self._left and store.has(self._left) else base
        if changed := store.changed_paths(left, found):
            store.keep(found, "found by a resume")
            store.keep(left, "expected by a resume")
            raise WorkspaceError(
                f"Someone has changed {some_of(changed)} in {str(store.path)!r} since this run "
                "stopped, and it would overwrite that. Nothing was touched. Undo those changes, or "
                "resume in a fresh checkout, or set them aside with "
                f"`loopwright snapshots {store.path} --restore {left.label}`."
            )

    async def close(self, tree: WorkingTree, error: BaseException | None) -> None:
        """Leave in the folder the draft that the result reports."""
        is_refused = isinstance(error, RUN_ERRORS) and not isinstance(error, Paused)
        if is_refused and self._folder is not None and not tree.has_been_used:
            await off_loop(lambda: self._sign_off(self._folder))  # a part of a replay is no draft
            return
        clash = await off_loop(lambda: self._close(tree))
        if self._record is not None and self._entry is not None and self._folder is not None:
            await self._record_ending(tree)
        if clash is None or isinstance(error, OutsideClash):
            return
        if isinstance(error, Exception) and not isinstance(error, Paused):
            error.add_note(str(clash))
        else:
            raise clash

    def _close(self, tree: WorkingTree) -> OutsideClash | None:
        result = self._call.result
        folder = self._folder
        clash = None
        with self._store.explaining():
            tree.look()
            result.changes = changes = tree.record(END)
            if broken := tree.broken_protection():
                result.completed = False
                result.rejected = True
                result.feedback = protection_complaint(broken)
            if folder is not None and not self._is_past:
                tree.update_fallback()
                clash = self._leave(tree)
            elif folder is not None and self._has_gone_further(tree):
                self._refuse_to_overwrite(folder.look(), tree.project.base)
                clash = self._leave(WorkingTree(tree.project, tree.draft, folder))
            now = tree.draft if folder is None else folder.snapshot
            result.changes = replace(changes, displaced=self._others.displaced(now))
            tree.close()
        return clash

    def _leave(self, tree: WorkingTree) -> OutsideClash | None:
        clash = None
        try:
            tree.prepare()
        except OutsideClash as error:  # the folder has all the rest
            clash = error
        self._sign_off(self._folder)
        return clash

    def _has_gone_further(self, tree: WorkingTree) -> bool:
        return self._left not in (tree.draft, self._others.laid_over(tree.draft)[0])

    def _sign_off(self, folder: Folder | None) -> None:
        if self._note is not None and folder is not None:
            self._note.write_text(folder.snapshot.id)

    async def _record_ending(self, tree: WorkingTree) -> None:
        """Record how the folder is left, and the way back, in case its snapshots are cleared."""
        assert self._record is not None and self._entry is not None
        journal = self._record.journal
        if journal.fault is None and (changes := self._call.result.changes) is not None:
            self._report(changes)
        if self._entry.get("left") != tree.draft.id and journal.fault is None:
            pack = await off_loop(lambda: self._store.pack(tree.draft, tree.project.base))
            journal.note(
                self._key, self._entry | {"left": tree.draft.id, "pack": pack_to_json(pack)}
            )


def _as_it_began(workspace: Workspace, entry: dict[str, Any]) -> Workspace:
    """A resume that is given only a path must lose no protection, of some files or of all."""
    workspace = copy(workspace)
    workspace.protect = tuple(dict.fromkeys([*workspace.protect, *entry.get("protect", ())]))
    workspace.copy |= entry.get("copy", False)
    return workspace


def _has_ended(record: CallRecord) -> bool:
    entry = record.entry or {}
    return entry.get("state") in ("done", "ended") or "error" in entry
