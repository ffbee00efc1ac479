"""What each step and judge does to the files, and how a stored run replays that.

A replay skips a step's code, and so its writes. So the entry that holds a step's value also holds
its edit: the snapshots before and after, and the objects between them. They are stored together or
not at all. A step that fails or is cancelled leaves no edit, in the journal or in the folder.

In the journal, the entry `KEY:workspace` has `version` 1, the snapshots `base` and `left`,
`ignored`, `protect`, `copy`, and a `pack` that leads from `left` back to `base`. An effect's `edit`
has the snapshots `old` and `new`, a `number` that orders the edits of one folder, whether it is
`shared` from another attempt, and a `pack`. An effect that used the folder for a judge has
`judges_files`. A loop's checkpoint has `files`. An outcome and each cycle have `changes`, and so
has the header, for a run that is killed. Its output is then that of a call that ended with the same
`snapshot`. A pack is git's, in base64. A snapshot is a tree's id and, after a hyphen, that of a
JSON blob with unusual modes and empty folders.
"""

from __future__ import annotations

import math
from base64 import b64decode
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from ..journal.format.codec import PLAIN, Unstorable
from ..journal.record import record_of
from ..kernel.call import Call
from ..kernel.protocols import Effect
from ..kernel.scope import Handler
from ..values.changes import some_of
from ..values.snapshot import fingerprint
from ..values.span import Role
from ..values.stops import StoppedByGuard
from ..values.traits import Shape
from ..values.verdict import Verdict
from . import FILES, files_of
from .commands import off_loop
from .snapshots import Snapshot, pack_to_json
from .tree import Edit, WorkingTree


def tracking(proceed: Handler) -> Handler:
    """The layer round each call that has files."""

    async def run(call: Call) -> Any:
        fork = FILES.of(call)
        assert fork is not None
        fork.admit(call)
        tree = fork.tree
        if (record := record_of(call)) is not None and record.journal is tree.project.journal:
            record.snapshot = lambda: tree.draft.id
        start = await tree.settled()
        is_judge = call.span.role is Role.JUDGE
        if is_judge:
            await off_loop(tree.changes)  # which a critic will ask for, on the event loop
            if broken := tree.broken_protection():
                return Verdict(False, protection_complaint(broken), -math.inf)
        tree.running[call] = start
        try:
            await _note_progress(tree)
            output = await proceed(call)
        except BaseException as error:
            del tree.running[call]
            if call.span.is_branch and isinstance(error, Exception):  # so it is not merged
                call.span.roll_back()
            await tree.undo(start if is_judge else tree.kept.pop(call, await tree.settled()))
            _tell_parent(tree, call)
            raise
        del tree.running[call]
        tree.kept.pop(call, None)
        is_denied = output is None and isinstance(call.result.stopped, StoppedByGuard)
        if is_judge or is_denied:
            await tree.undo(start)
        elif tree.uses and not tree.is_ready:  # code above this call is about to go on
            await off_loop(tree.prepare)
        _tell_parent(tree, call)
        await _note_progress(tree)
        return output

    return run


async def _note_progress(tree: WorkingTree) -> None:
    if tree.project.note_progress is not None:
        await tree.project.note_progress()


def _tell_parent(tree: WorkingTree, call: Call) -> None:
    """A step that is cut short reports its latest child's work, and so must leave those files."""
    for use in tree.uses:
        if use.call is call.parent and call.span.is_work:
            use.work_so_far = tree.draft


def protection_complaint(paths: list[str]) -> str:
    return (
        f"The draft is rejected, because it changed protected files: {some_of(paths)}. "
        "Put them back as they were, and do the task without changing them."
    )


async def perform_tracked(
    call: Call, effect: Effect, perform: Callable[[Call, Effect], Awaitable[Any]]
) -> Any:
    """Do or replay an effect, and with it what it does to the files."""
    tree = files_of(call)
    assert tree is not None
    tracked = _TrackedEffect(tree, call, effect)
    value = await perform(call, replace(effect, work=tracked.work, codec=tracked))
    await tracked.apply_if_skipped()
    return value


class _TrackedEffect:
    """One effect's work, and the codec that stores its edit beside its value."""

    def __init__(self, tree: WorkingTree, call: Call, effect: Effect) -> None:
        self._tree = tree
        self._call = call
        self._effect = effect
        self._codec = effect.codec or PLAIN
        self._edit: Edit | None = None
        self._has_run = False
        self._is_replayed = False
        self._may_lack_files = False  # whether its code may have written what no edit holds
        self._judges_files = False  # whether it has used the folder for a judge
        self._is_shared = False  # whether the edit was made by another attempt's start

    async def work(self, given: Any) -> Any:
        tree = self._tree
        self._has_run = True
        self._share()
        old = await tree.settled()
        awaited = self._call.unplanned
        # A tagged effect is a model request or a hook. Few use the files, and those ask for them.
        # While a question waits, it is people who write.
        is_idle = self._effect.tag or self._call.traits.shape is Shape.QUESTION
        use = None if is_idle else await tree.enter(self._call)
        self._may_lack_files = True
        try:
            value = await self._effect.work(given)
        except BaseException:
            if use is not None:
                tree.uses.remove(use)
                self._may_lack_files = await off_loop(tree.look) != old
                if use.is_alone:
                    # A replay skips the children of what starts once, so their work must go too.
                    await tree.undo(old if self._effect.once else use.work_so_far or old)
            raise
        self._may_lack_files = False
        if use is not None:
            tree.uses.remove(use)
            if use.has_looked and use.judges:
                self._note_judging()
        skips_children = self._effect.final and self._call.unplanned != awaited
        if use is not None or skips_children or tree.may_have_changed:
            await off_loop(lambda: self._note_edit(old))
        self._share()
        return value

    def _note_judging(self) -> None:
        self._judges_files = True
        self._tree.project.judges_of_files.update(self._tree.judges_above(self._call))

    def _note_edit(self, old: Snapshot) -> None:
        edit = self._tree.edit_since(old)
        if edit is not None and self._call.recorder:
            edit = replace(edit, pack=self._tree.project.store.pack(edit.old, edit.new))
        self._edit = edit

    # An approved or at-most-once call starts in one attempt, and the others are given its value.
    # They must be given its edit as well, or they would report work that their files lack.

    @property
    def _identity(self) -> tuple[str, str]:
        call = self._call
        return call.agent.name, fingerprint(call.identity or call.message)

    def _share(self) -> None:
        if self._effect.once:
            self._tree.project.once[self._identity] = self._edit

    def _take_over(self) -> None:
        if self._effect.once and not self._has_run:
            self._edit = self._edit or self._tree.project.once.get(self._identity)
            self._is_shared = True

    async def apply_if_skipped(self) -> None:
        if self._has_run:
            return
        if not self._is_replayed:
            self._take_over()
        elif not self._is_shared:
            self._share()
        if (edit := self._edit) is not None:
            await off_loop(lambda: self._tree.replay(edit, merge=self._is_shared))

    # The `Codec` protocol

    @property
    def hint(self) -> Any:
        return self._codec.hint

    def encode(self, value: Any, given: Any) -> tuple[dict[str, Any], Any]:
        if self._may_lack_files:  # its thread has returned after all
            raise Unstorable("what it wrote has been rolled back")
        fields, value = self._codec.encode(value, given)
        self._take_over()
        if self._judges_files:
            fields = fields | {"judges_files": True}
        if (edit := self._edit) is None:
            return fields, value
        stored = {"number": edit.number, "old": edit.old.id, "new": edit.new.id}
        stored |= {"pack": pack_to_json(edit.pack), "shared": self._is_shared}
        return fields | {"edit": stored}, value

    def decode(self, entry: dict[str, Any], given: Any) -> Any:
        self._is_replayed = True
        if entry.get("judges_files"):
            self._note_judging()
        if (stored := entry.get("edit")) is not None:
            old = Snapshot.parse(stored["old"])
            new = Snapshot.parse(stored["new"])
            self._edit = Edit(stored["number"], old, new, b64decode(stored["pack"]))
            self._is_shared = stored["shared"]
        return self._codec.decode(entry, given)
