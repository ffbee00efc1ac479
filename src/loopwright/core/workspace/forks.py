"""What attempts and branches do to the files: undoing, copying and merging them."""

from __future__ import annotations

from collections.abc import Sequence

from ..kernel.call import Call
from .commands import off_loop
from .tree import Edit, WorkingTree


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
            self.tree.keep("a branch")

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
