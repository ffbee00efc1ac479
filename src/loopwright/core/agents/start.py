"""The files that a flow began with, as a rival to its drafts.

A text has no draft before the first, but a folder has: every edit may make it worse. So a flow that
keeps the best also has its judge score the start. Only a judge that has used the folder is asked,
since another would say the same again. It is given the message that it has just had, so that only
the files differ.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..kernel.call import CURRENT, Callee, Lane, new_call
from ..values.errors import is_catchable
from ..values.span import OBSERVER, Place, Role
from ..workspace import files_of

if TYPE_CHECKING:
    from ..values.result import Result
    from ..workspace.tree import WorkingTree

START_PLACE = ("start", 0, OBSERVER)


class Start:
    """The files of a call or a branch, as they are when this is made."""

    def __init__(self, lane: Lane, files: WorkingTree) -> None:
        self.changes = files.changes()
        self._lane = lane
        self._files = files

    @classmethod
    def of_current_call(cls) -> Start | None:
        if (call := CURRENT.get()) is None or (files := files_of(call)) is None:
            return None
        return cls(call, files)

    @property
    def is_edited(self) -> bool:
        return self._files.current().id != self.changes.snapshot

    def matters_to(self, judge: Callee) -> bool:
        return judge.name in self._files.project.judges_of_files

    async def judged_by(
        self, judge: Callee, message: Any, outer: tuple[Place, ...] = ()
    ) -> Result[Any] | None:
        """Return the judge's reply, or `None` if it fails, as it may on unedited files."""
        call = self._lane.call
        child = new_call(judge, message, call, START_PLACE, self._lane.scope)
        child.span.nest_in(outer)
        child.span.take_role(Role.JUDGE)
        async with self._files.showing(self.changes):
            try:
                reply: Result[Any] = await child.begin()
            except Exception as error:
                recorder = call.recorder
                if recorder.catches(error, is_catchable) if recorder else is_catchable(error):
                    return None
                raise
        return reply

    def go_back(self) -> None:
        """Put the files back, and have the result say where the edits are."""
        self._files.set_aside(self.changes)
