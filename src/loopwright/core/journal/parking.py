"""Noticing that nothing in a run can go on without a person."""

from __future__ import annotations

from contextvars import Context
from typing import TYPE_CHECKING, Any

import anyio

from ..backend import Task
from ..errors import AnswerError, Paused

if TYPE_CHECKING:
    from ..question import Question
    from .journal import Journal
    from .trail import Trail


class Parking:
    """Holds the calls that wait for an answer, and pauses the run when only they are left.

    Tasks that user code starts are not ours to see, so it looks at the call tree instead: a call
    is idle when it waits for an answer, or all its running children are idle. Two looks in a row
    must agree, which gives a sibling that is about to start the time to do so.
    """

    def __init__(self, journal: Journal) -> None:
        self.questions: list[Question] = []  # as they were when the run paused
        self.refusal: AnswerError | None = None
        self._journal = journal
        self._parked: dict[Trail, Question] = {}
        self._watcher: Task[None] | None = None

    async def wait(self, trail: Trail, question: Question) -> Any:
        """Wait until cancelled."""
        self._parked[trail] = question
        if self._watcher is None or self._watcher.done:
            self._watcher = Task(self._watch, Context())
        try:
            await anyio.sleep_forever()
        finally:
            del self._parked[trail]

    async def close(self) -> None:
        if self._watcher is not None:
            await self._watcher.stop()

    async def _watch(self) -> None:
        root, delay = self._journal.root, 0.005
        assert root is not None
        before: dict[Trail, tuple[int, int]] = {}
        while self._parked:
            await anyio.sleep(delay)
            now: dict[Trail, tuple[int, int]] = {}
            released: list[Trail] = []
            if self._settled(root, before, now, released) and not released:
                in_order = sorted(self._parked, key=lambda trail: trail.order)
                self.questions = [self._parked[trail] for trail in in_order]
                self._journal.stop(self.refusal or Paused(self._journal.run_id, self.questions))
                return
            delay = 0.005 if released or now != before else min(delay * 2, 0.1)
            before = now

    def _settled(
        self,
        trail: Trail,
        before: dict[Trail, tuple[int, int]],
        now: dict[Trail, tuple[int, int]],
        released: list[Trail],
    ) -> bool:
        children = [self._settled(child, before, now, released) for child in list(trail.running)]
        waits_for_children = len(children) >= max(trail.branches, 1) and all(children)
        if trail not in self._parked and not waits_for_children:
            return False
        now[trail] = (trail.children, len(children))
        if before.get(trail) != now[trail]:
            return False
        callbacks, trail.call.on_parked = trail.call.on_parked, ()
        for callback in callbacks if trail is not self._journal.root else ():
            callback()  # it lets go of a place that something else may be waiting for
            released.append(trail)
        return True
